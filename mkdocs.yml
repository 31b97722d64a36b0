site_name: marl-wm-envs
site_description: World models learned from multi-agent logs, served as PettingZoo environments
use_directory_urls: false # so that the built site opens from the disk, without a server

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., agents]
          options:
            docstring_options: # one entry under Args may describe several arguments
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: [docs/reference/extension.py]
            filters: public
            line_length: 100
            members_order: [__all__, source]
            merge_init_into_class: true
            preload_modules: [marl_wm_envs]
            separate_signature: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Quick start: index.md
  - Logs:
      - tables.md
      - data.md
      - formats.md
      - scaling.md
      - own-environment.md
  - World models:
      - world-model.md
      - latent-model.md
      - transformer-model.md
      - environments.md
      - trust.md
      - own-dynamics.md
  - Decisions:
      - compare.md
      - export.md
  - Agents:
      - agents.md
      - baselines.md
      - shaping.md
      - trainers.md
      - own-agent.md
  - Continual learning:
      - streams.md
      - continual.md
      - comad.md
  - Built-in tasks:
      - tasks.md
      - simulators.md
      - behaviours.md
  - Experiments:
      - command-line.md
      - runs.md
      - gpu.md
  - Results:
      - benchmarks.md
      - degraded-results.md
      - decision-results.md
      - baseline-results.md
      - shaping-results.md
      - continual-results.md
      - speed.md
  - Background:
      - departures.md
      - architecture.md
  - Reference:
      - reference/envs.md
      - reference/agents.md
      - reference/networks.md
      - reference/interop.md
