site_name: django-cachecontract
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would load from another host.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
nav:
  - index.md
  - Start:
      - getting-started.md
      - advisor.md
      - queries.md
      - tutorial.md
      - comparison.md
  - How to:
      - recipes.md
      - functions.md
      - invalidation.md
      - relations.md
      - rest-framework.md
      - counters.md
      - events.md
      - tenancy.md
      - outside-writers.md
      - http.md
      - testing.md
      - tools.md
  - Operate:
      - redis.md
      - celery.md
      - protecting-the-database.md
      - monitoring.md
      - runbook.md
      - removing.md
  - Reference:
      - contracts.md
      - settings.md
      - commands.md
      - checks.md
      - guarantees.md
      - benchmarks.md
      - real-sites.md
  - Inside:
      - how-it-works.md
      - contributing.md
