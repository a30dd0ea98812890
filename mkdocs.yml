# Zensical's settings. scripts/build_site.py adds some pages before it runs Zensical.
site_name: mwi
site_description: Interpretability on worlds whose hidden state is known exactly
use_directory_urls: false # so that the site opens from a folder, with no server
theme:
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]
extra_css: [site.css]
extra:
  # Written by the script. With this in its name, the offline plugin loads no shim from the network.
  polyfills: [assets/no-iframe-worker.js]
markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - offline # puts the search index in a script, which a page opened from a folder may load
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            filters: ["!^_"]
            # What is returned is told in sentences, and not as an item for each line.
            docstring_options: { returns_multiple_items: false, returns_named_value: false }

nav:
  - Start here: index.md
  - Concepts: concepts.md
  - Tutorials:
      - tutorials/1-read-and-edit-a-board.md
      - tutorials/2-find-the-routing-head.md
      - tutorials/3-one-world-in-two-languages.md
      - tutorials/4-poker-beliefs.md
      - tutorials/5-gene-network-agents.md
      - tutorials/6-bring-your-own-model.md
      - tutorials/7-bring-your-own-world.md
      - tutorials/8-draw-a-circuit-in-gpt-2.md
      - tutorials/9-enter-the-scoreboard.md
      - tutorials/10-explain-one-move.md
      - tutorials/11-change-one-rule.md
  - How to:
      - explorer.md
      - worlds.md
      - reading.md
      - poker.md
      - markov.md
      - models.md
      - hooks.md
      - probes.md
      - patching.md
      - circuits.md
      - components.md
      - explanations.md
      - steering.md
      - alignment.md
      - dictionaries.md
      - scoreboard.md
      - reservoirs.md
      - agents.md
      - talk.md
      - training.md
      - studies.md
  - Results:
      - results.md
      - claims.md
      - learning-order.md
      - beliefs.md
      - language-game.md
      - benchmarks.md
  - Reference:
      - api.md
      - glossary.md
      - commands.md
      - formats.md
      - development.md
      - citations.md
