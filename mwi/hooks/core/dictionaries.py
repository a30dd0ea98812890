"""Whatever a user calls a dictionary, with the sites that it reads and rebuilds.

Its units are made a site of their own, so that every tool can read and edit them as it does
neurons.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from mwi import inputs, store
from mwi.hooks.access import sites
from mwi.hooks.access.anatomy import anatomy_of
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.access.taps import Hook
from mwi.hooks.core.edits import as_tensor, finite
from mwi.hooks.engine.block import precise

Units = Float[Tensor, "game pos unit"]
_DEFAULT_SITE = "resid_post"


class Dictionary:
    """`reads` and `writes` are the same site, except in a transcoder."""

    def __init__(self, model: Hookable, given: Any, layer: int | None, site: str | None) -> None:
        if isinstance(given, str) and given != "neurons":
            raise ValueError(f"unknown dictionary {given!r}; the only name is 'neurons'")
        self.given, self._cfg = given, getattr(given, "cfg", None)
        is_transcoder = getattr(self._cfg, "transcode", False) or hasattr(self._cfg, "d_out")
        self.reads = _read_site(model, self._said("hook_name"), layer, site, is_transcoder)
        self.writes = self.reads
        if is_transcoder:
            self.writes = _written_site(model, self._said("hook_name_out"), self.reads)
        self.head: int | None = self._said("hook_head_index")
        self.point = Point(f"the dictionary at {self.reads.name}", None, self.reads.layer, self)
        self.reads_context = type(given).__name__ == "TemporalSAE"
        """Whether a token's units depend on the tokens before it."""
        options = self._said("model_from_pretrained_kwargs") or {}
        self._centres = options.get("center_writing_weights") and _ignores_mean(model, self.reads)
        self._decode = getattr(
            given, "decode" if hasattr(given, "encode") else "inverse_transform", None
        )

    @property
    def decodes(self) -> bool:
        return self._decode is not None or isinstance(self.given, str)

    @property
    def identity(self) -> object:
        """Equal for two copies of one torch dictionary."""
        own = self.given
        is_module = isinstance(own, nn.Module)
        return store.fingerprint(dict(own.named_parameters())) if is_module else id(own)

    def seen(self, acts: Tensor) -> Float[Tensor, "game pos d"]:
        """As much of a site's activations as it deals with, centred if it was trained on such."""
        x = precise(acts.flatten(2) if self.head is None else acts[:, :, self.head])
        return x - x.mean(2, keepdim=True) if self._centres else x

    def units(self, acts: Tensor) -> Units:
        """From the activations at `reads`."""
        given, x = self.given, self.seen(acts)
        if isinstance(given, str):
            return x.clone()
        method = getattr(given, "encode", None) or getattr(given, "transform", given)
        if not callable(method):
            matrix = finite(given, "the dictionary").to(x)
            if matrix.shape[1:] != x.shape[2:]:
                raise ValueError(
                    f"the dictionary has shape {[*matrix.shape]}; give [unit, {x.shape[2]}]"
                )
            return x @ matrix.T
        rows = x if self.reads_context else x.flatten(0, 1)
        if getattr(given, "hook_z_reshaping_mode", False):  # it joins the heads itself
            rows = rows.unflatten(-1, (-1, acts.shape[-1]))
        found = self._called(method, rows)
        if hasattr(found, "top_indices"):  # sparsify's
            blank = found.top_acts.new_zeros(len(rows), given.num_latents)
            found = blank.scatter(1, found.top_indices, found.top_acts)
        return self._by_token(found, x)

    def rebuilt(
        self, acts: Tensor, change: Callable[[Units], Units] | None = None
    ) -> Float[Tensor, "game pos d"]:
        """From the activations at `reads` to its guess of those at `writes`.

        It always encodes first, as a dictionary that normalises its input undoes that in decoding.
        """
        given, x, units = self.given, self.seen(acts), self.units(acts)
        new = units if change is None else change(units)
        if self._decode is None:
            if not self.decodes:
                raise ValueError("this dictionary cannot decode, so its units cannot be changed")
            return new
        if self.reads_context:  # its `decode` leaves out what it predicts from earlier tokens
            return self._by_token(self._called(given, x), x) + (new - units) @ given.W_dec.to(x)
        if hasattr(given, "num_latents"):  # sparsify's `decode` takes only the active units
            found = new @ given.W_dec.to(x) + given.b_dec.to(x)
        else:
            found = self._by_token(self._called(self._decode, new.flatten(0, 1)), x, heads=True)
        skip = getattr(given, "W_skip", None)
        return found if skip is None else found + x @ skip.to(x).T

    def put(self, written: Tensor, new: Float[Tensor, "game pos d"]) -> Tensor:
        """The activations at `writes`, with `new` as the part that it deals with."""
        if self.head is not None:
            return written.select_scatter(new.to(written), 2, self.head)
        if new.shape != written.flatten(2).shape:
            raise ValueError(f"the dictionary rebuilt {[*written.shape]} as {[*new.shape]}")
        new = new + written.mean(2, keepdim=True) if self._centres else new
        return new.to(written).reshape(written.shape)

    def hooks(self, hook: Hook) -> list[tuple[Point, Hook]]:
        """A change of the units is decoded and added, so what the dictionary misses is kept."""
        changes: list[Tensor] = []

        def read(acts: Tensor) -> None:
            changes.clear()
            if (new := hook(self.units(acts))) is not None:
                changes.append(self.rebuilt(acts, lambda _: new) - self.rebuilt(acts))

        def write(acts: Tensor) -> Tensor | None:
            return self.put(acts, self.seen(acts) + changes.pop()) if changes else None

        return [(self.reads, read), (self.writes, write)]

    def weights(self, unit: int) -> tuple[Tensor | None, Tensor | None]:
        """The directions that a unit reads and writes at those sites, if they are known."""
        given = self.given
        encoder = getattr(getattr(given, "encoder", None), "weight", None)
        encoder = given.W_enc.T if hasattr(given, "W_enc") else encoder
        first, second = (
            None if x is None else precise(x[unit].detach())
            for x in (encoder, getattr(given, "W_dec", None))
        )
        return (first - first.mean() if self._centres and first is not None else first), second

    def _said(self, name: str) -> Any:
        return getattr(getattr(self._cfg, "metadata", self._cfg), name, None)

    def _called(self, method: Callable[[Any], Any], rows: Tensor) -> Any:
        given = self.given
        if hasattr(given, "fit") and not isinstance(given, nn.Module):  # scikit-learn's
            return method(rows.detach().cpu().numpy())
        owner = getattr(method, "__self__", given)
        if not isinstance(owner, nn.Module):
            return method(rows.cpu())
        with inputs.without_dropout(owner):
            return method(rows.to(next(owner.parameters(), rows)))

    def _by_token(self, found: Any, x: Tensor, *, heads: bool = False) -> Tensor:
        found = as_tensor(found)
        found = finite(found.to_dense(), "the dictionary's output")
        rows = found.flatten(1) if heads else found.flatten(0, 1) if self.reads_context else found
        if rows.ndim != 2 or len(rows) != x.shape[:2].numel():
            raise ValueError(
                f"the dictionary made {[*x.flatten(0, 1).shape]} into {[*found.shape]}, not [n, "
                "unit]"
            )
        return rows.to(x).unflatten(0, x.shape[:2])


def _ignores_mean(model: Hookable, point: Point) -> bool:
    """Whether only LayerNorms read what is here, which is when TransformerLens centres it."""
    anatomy = anatomy_of(model) if point.kind in (*sites.STREAM, "attn_out", "mlp_out") else None
    return bool(anatomy and anatomy.final_norm and anatomy.final_norm.measured.centres)


def _named(model: Hookable, name: str) -> Point | None:
    return Point.named(name) if name in sites.hook_names(model) else sites.at_module(model, name)


def _read_site(
    model: Hookable, own: str | None, layer: int | None, site: str | None, is_transcoder: bool
) -> Point:
    """A dictionary that names its site is read there, and the user may only agree."""
    chosen = site not in (None, _DEFAULT_SITE)
    if not own:
        return sites.locate(
            model, site if site and chosen else "mlp_in" if is_transcoder else _DEFAULT_SITE, layer
        )
    if (point := _named(model, own)) is None:
        if site and chosen:
            return sites.locate(model, site, layer)
        raise ValueError(
            f"the dictionary reads {own}, which this model does not have; name the site that holds "
            "the same activations with site="
        )
    if not chosen and layer in (None, point.layer):
        return point
    asked = sites.locate(model, site or _DEFAULT_SITE, point.layer if layer is None else layer)
    if _stream_place(asked) != _stream_place(point):
        raise ValueError(
            f"the dictionary reads {own}, not {asked.name}; leave out layer= and site="
        )
    return point


def _stream_place(point: Point) -> object:
    """The stream after one layer is the stream before the next."""
    after = {"resid_pre": 0, "resid_post": 1}.get(point.kind or "")
    return point if after is None else (point.layer or 0) + after


def _written_site(model: Hookable, own: str | None, reads: Point) -> Point:
    if own:
        if (point := _named(model, own)) is None:
            raise ValueError(f"the transcoder writes {own}, which this model does not have")
        return point
    if reads.kind == "resid_pre":
        return sites.locate(model, "resid_post", reads.layer)
    if reads.kind not in ("mlp_in", "resid_mid") and ".ln2." not in reads.name:
        raise ValueError(f"a transcoder reads an MLP's input, not {reads.name}; use site='mlp_in'")
    itself = reads.kind == "mlp_in" and _named(model, sites.MLP_SUM.format(layer=reads.layer))
    return itself or sites.locate(model, "mlp_out", reads.layer)
