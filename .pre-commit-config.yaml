# The tools are those of .venv, so that a commit is held to the same versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
