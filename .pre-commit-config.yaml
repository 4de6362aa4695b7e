# The quick half of `make lint`. The hooks run the tools that `make setup` installs, so the two cannot disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        files: (\.pyi?|pyproject\.toml)$
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        files: \.(pyi?|md)$
        require_serial: true
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh)$
