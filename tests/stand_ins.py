"""Files of the published models' exact shape, which play well, and a server for them.

The real files cannot be counted on in a test. These hold a shipped model's weights, rewritten for
LayerNorm and GELU at twice its width.
"""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import least_squares

import mwi

CENTRE_AND_PASS = [28, 29, 36, 37, 65]


def _square_from_gelus():
    """Slopes, shifts and weights with which four GELUs come close to relu(x)^2 on [-1, 1]."""
    x = torch.linspace(-1, 1, 201, dtype=torch.float64)

    def error(numbers):
        slopes, shifts, weights = torch.from_numpy(numbers).view(3, 4)
        found = F.gelu(slopes * (x[:, None] - shifts)) @ weights
        return ((found - x.relu().square()) / (0.05 + x.relu())).numpy()

    start = np.array([[30, 12, 6, 4], [0.04, 0.2, 0.45, 0.8], [0.005, 0.03, 0.1, 0.2]])
    return torch.from_numpy(least_squares(error, start.ravel()).x).float().view(3, 4)


@torch.no_grad()
def mingpt(name):
    """The stream is x beside -x, so that LayerNorm does what RMS normalisation did."""
    model = mwi.load(name)
    largest = mwi.activations(model, mwi.world(name).sample(8), site="mlp_pre").amax((1, 2))
    slopes, shifts, weights = _square_from_gelus()

    def reads(matrix):
        return F.pad(matrix.T, (0, 256))

    def writes(matrix):
        return torch.cat([matrix, -matrix], -1)

    state = {
        "tok_emb.weight": writes(model.W_E),
        "pos_emb": writes(model.W_pos)[None, :59],
        "head.weight": reads(model.W_U),
        "ln_f.weight": torch.ones(512),
        "ln_f.bias": torch.zeros(512),
    }
    for layer, (block, top) in enumerate(zip(model.blocks, largest.clamp(min=1), strict=True)):
        attn, mlp = block.attn, block.mlp
        heads = {"query": attn.W_Q * 2**0.5, "key": attn.W_K, "value": attn.W_V}
        own = {
            f"attn.{part}.weight": reads(F.pad(w, (0, 32)).transpose(0, 1).flatten(1))
            for part, w in heads.items()
        }
        own["attn.proj.weight"] = writes(F.pad(attn.W_O, (0, 0, 0, 32)).flatten(0, 1)).T
        own["mlp.0.weight"] = torch.cat([reads(slope * mlp.W_in / top) for slope in slopes])
        own["mlp.0.bias"] = (slopes[:, None] * (mlp.b_in / top - shifts[:, None])).flatten()
        own["mlp.2.weight"] = writes(
            torch.cat([w * top[:, None] ** 2 * mlp.W_out for w in weights])
        ).T
        own |= {"ln1.weight": torch.ones(512), "ln2.weight": torch.ones(512)}
        own = {key.replace("weight", "bias"): torch.zeros(512) for key in own} | own
        own["attn.mask"] = torch.ones(1, 1, 59, 59).tril()
        state |= {f"blocks.{layer}.{key}": value for key, value in own.items()}
    return {key: value.contiguous() for key, value in state.items()}


def othello_gpt(folder):
    """In 61 tokens and under TransformerLens's names, with no LayerNorm weights."""
    state, kept = mingpt("classic"), np.setdiff1d(np.arange(66), CENTRE_AND_PASS)
    state |= {key: state[key][kept] for key in ("tok_emb.weight", "head.weight")}
    torch.save(state, folder / "li.ckpt")
    ported = mwi.load(folder / "li.ckpt").state_dict()
    return {key: value for key, value in ported.items() if "ln" not in key}


@contextlib.contextmanager
def hub(files):
    """Serves `{"owner/repository/file": path}` as the hub does. Yields its URL and requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.command, self.path))
            if not (path := files.get(self.path[1:].replace("/resolve/main", ""))):
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                self.end_headers()
                return None
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(self.path.encode()).hexdigest()}"')
            self.send_header("Content-Length", str(path.stat().st_size))
            self.end_headers()
            return path

        def do_GET(self):
            if path := self.do_HEAD():
                self.wfile.write(path.read_bytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
