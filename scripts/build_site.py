"""Build the manual as a site: python -m scripts.build_site [FOLDER]

Zensical is given a copy of docs/, completed by the tutorials, the API's entries and links to both.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

import mwi

ROOT = Path(__file__).parents[1]
RESULTS = {
    "models.agent.Agent": "play act value",
    "explorer.widget.Explorer": "code set plot",
    "dialogue.conversation.Conversation": "say",
    "dialogue.turns.Turn": "df frame agrees",
}
# A block of code, a heading or a link is matched whole, so that what is inside it is left alone.
_CODE = re.compile(r"(?ms)^```.*?^```|^#[^\n]*|\[[^\]\n]*\]\(|`(mwi\.)?(\w*)([^`\n]*)`")


def build(site: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_pages(Path(scratch, "docs"))
        shutil.copy(ROOT / "mkdocs.yml", scratch)
        command = [sys.executable, "-m", "zensical", "build", "--strict"]
        subprocess.run(command, cwd=scratch, check=True)
        shutil.copytree(Path(scratch, "site"), site, dirs_exist_ok=True)
        (worker,) = Path(scratch).glob("site/assets/javascripts/workers/search.*.js")
        # A page opened from a folder may not start a worker from a file, but may from a blob.
        blob = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text('utf-8'))}]))"
    shim = f"window.Worker = class extends Worker {{ constructor() {{ super({blob}); }} }};"
    (site / "assets/no-iframe-worker.js").write_text(shim, "utf-8")


def _write_pages(docs: Path) -> None:
    shutil.copytree(ROOT / "docs", docs)
    (docs / "tutorials").mkdir()
    pages = {path.name: path.read_text("utf-8") for path in docs.glob("*.md")}
    for path in ROOT.glob("tutorials/*.ipynb"):
        shutil.copy(path, docs / "tutorials")
        pages[f"tutorials/{path.stem}.md"] = _tutorial(path)
    nav = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    if unmatched := {*nav} ^ {*pages}:
        sys.exit(f"the pages and the nav of mkdocs.yml differ in {', '.join(sorted(unmatched))}")
    for name, text in pages.items():
        # In the repository, links go to the notebooks.
        text = re.sub(r"\]\(\.\./(tutorials/[^)]+)\.ipynb\)", r"](\1.md)", text)
        text = text + _entries() if name == "api.md" else _linked(text, name)
        (docs / name).write_text(text, "utf-8")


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


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "site")
