# The example shop on PostgreSQL, Redis and Celery: `docker compose up --build`.
# The web service prints the admin's address and password once it has played its traffic.
name: cachecontract-demo

x-shop: &shop
  build:
    context: .
    dockerfile_inline: |
      FROM python:3.13-slim
      WORKDIR /app
      COPY pyproject.toml README.md manage.py ./
      COPY django_cachecontract django_cachecontract
      COPY testproject testproject
      RUN pip install --no-cache-dir ".[demo]" && useradd shop
      USER shop
  init: true
  environment:
    DATABASE_URL: postgres://shop:shop@postgres/shop
    REDIS_URL: redis://redis/0
    PYTHONUNBUFFERED: "1"
  depends_on:
    migrate: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    healthcheck:
      # Over TCP, because the image first runs a set-up server that answers on its socket only.
      test: pg_isready --host 127.0.0.1 --username shop
      interval: 1s
      retries: 60

  redis:
    image: redis:7
    healthcheck:
      test: redis-cli ping
      interval: 1s
      retries: 60

  migrate:
    <<: *shop
    command: python manage.py migrate
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }

  worker:
    <<: *shop
    command: celery -A testproject worker --beat --concurrency 2 --schedule /tmp/celerybeat-schedule

  web:
    <<: *shop
    command: python manage.py demo --host 0.0.0.0
    ports: ["127.0.0.1:8000:8000"]
