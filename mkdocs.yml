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
  - removing.md
  - Counters: counters.md
  - Events: events.md
  - Find out what to cache: advisor.md
  - index.md
  - Start:
      - tutorial.md
      - should-it-be-cached.md
      - moving-over.md
      - comparison.md
  - How to:
      - relations.md
      - functions.md
      - rest-framework.md
      - tenancy.md
      - outside-writers.md
      - http.md
      - testing.md
      - tools.md
  - Operate:
      - celery.md
      - redis.md
      - protecting-the-database.md
      - monitoring.md
      - runbook.md
  - Reference:
      - contracts.md
      - settings.md
      - commands.md
      - checks.md
      - guarantees.md
      - benchmarks.md
  - Inside:
      - how-it-works.md
      - contributing.md
