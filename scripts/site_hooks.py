"""Hooks that complete the site: the tutorials' pages, the API's entries, and the links to both."""

import json
import re
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.structure.files import File, Files

import mwi

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))
RESULTS = {
    "models.agent.Agent": "play act value",
    "explorer.widget.Explorer": "code set plot",
    "dialogue.conversation.Conversation": "say",
    "dialogue.turns.Turn": "df frame agrees",
}
# A block of code, a heading or a link is matched whole, so that what is inside it is left alone.
_CODE = re.compile(r"(?ms)^```.*?^```|^#[^\n]*|\[[^\]\n]*\]\(|`(mwi\.)?(\w*)([^`\n]*)`")


def on_files(files: Files, config: Any) -> Files:
    for path in TUTORIALS:
        files.append(File.generated(config, f"tutorials/{path.name}", abs_src_path=str(path)))
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=_tutorial(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if (name := page.file.src_uri) == "api.md":
        return markdown + _entries()
    # In the repository, links go to the notebooks.
    markdown = re.sub(r"\]\(\.\./(tutorials/[^)]+)\.ipynb\)", r"](\1.md)", markdown)
    return _linked(markdown, name)


def on_post_build(config: Any) -> None:
    """A page opened from a folder may not start a worker from a file, but may from a blob."""
    site = Path(config.site_dir)
    (worker,) = site.glob("assets/javascripts/workers/search.*.js")
    blob = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text('utf-8'))}]))"
    shim = f"window.Worker = class extends Worker {{ constructor() {{ super({blob}); }} }};"
    (site / config.extra["polyfills"][0]).write_text(shim, "utf-8")


def _path_of(name: str) -> str:
    return f"{getattr(mwi, name).__module__}.{name}"


def _entries() -> str:
    text = "".join(f"\n::: {_path_of(name)}\n" for name in mwi.__all__)
    text += "\n## Other things that they return\n"
    for name, members in RESULTS.items():
        options = f"heading_level: 3, merge_init_into_class: false, members: {members.split()}"
        text += f"\n::: mwi.{name}\n    options: {{{options}, inherited_members: true}}\n"
    return text


def _linked(markdown: str, page: str) -> str:
    """Public names link to the API where they stand, and the page ends with a list of its own."""

    def link(match: re.Match[str]) -> str:
        prefix, name, rest = match.groups()
        # A plain word, such as `world` or `circuit`, is as often an argument or a variable.
        certain = prefix or (rest and rest[0] == "(") or (name and not re.fullmatch("[a-z]+", name))
        return f"[{match[0]}][{_path_of(name)}]" if name in mwi.__all__ and certain else match[0]

    used = {*re.findall(r"\bmwi\.(\w+)", markdown)}
    own = [x for x in mwi.__all__ if x in used or f"]({page}" in (getattr(mwi, x).__doc__ or "")]
    listed = ", ".join(f"[`{name}`][{_path_of(name)}]" for name in sorted(own, key=str.lower))
    return _CODE.sub(link, markdown) + (f"\n\n---\n\nIn the API: {listed}.\n" if own else "")


def _tutorial(path: Path) -> str:
    parts = []
    for cell in nbformat.read(path, 4).cells:
        parts.append(f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source)
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text/plain": output.get("text")})
            if "image/png" in data:
                parts.append(f"![](data:image/png;base64,{data['image/png'].strip()})")
            elif "text/html" in data:  # a table, which takes the manual's look in place of pandas's
                html = re.sub(r'(?s)<style.*?</style>| (class|border)="\w*"', "", data["text/html"])
                parts.append(f'<div class="output">{html}</div>')
            else:
                parts.append(f"```text\n{data['text/plain'].rstrip()}\n```")
    title, _, rest = "\n\n".join(parts).partition("\n")
    return f"{title}\n\nTo run this page, open [its notebook]({path.name}) in JupyterLab.\n{rest}"
