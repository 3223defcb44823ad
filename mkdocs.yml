site_name: verl_like
use_directory_urls: false  # So that the site also works when opened from disk.
theme:
  name: readthedocs
  highlightjs: false  # highlight.js would be fetched from the web.
hooks: [scripts/manual_hooks.py]
validation:
  anchors: warn
not_in_nav: source/
nav:
  - index.md
  - Usage:
      - running.md
      - orders.md
      - python.md
      - watching.md
      - migrating.md
      - models.md
      - data.md
      - templates.md
      - rewards.md
      - code.md
      - sandbox.md
      - reliability.md
      - reproducing.md
      - limits.md
  - Methods:
      - algorithms.md
      - agents.md
      - programs.md
      - environments.md
      - images.md
      - supervised.md
      - distillation.md
      - lora.md
      - optimization.md
      - evaluation.md
      - export.md
      - extending.md
      - examples.md
      - policies.md
  - Speed and scale:
      - engines.md
      - async.md
      - scaling.md
      - platforms.md
      - performance.md
  - Reference:
      - keys.md
      - architecture.md
      - contributing.md
      - changes.md
