# Several gateways on PostgreSQL, which Caddy takes in turn. They share the `data` volume.
#   docker compose -f compose.yaml -f compose.replicas.yaml up -d
services:
  gateway:
    deploy:
      replicas: ${REPLICAS:-2}
    environment:
      GATEWAY_DATABASE_URL: postgres://gateway:${POSTGRES_PASSWORD}@postgres/gateway
      GATEWAY_SECRET_KEY: ${GATEWAY_SECRET_KEY:?set GATEWAY_SECRET_KEY in .env}
      GATEWAY_ADMIN_KEY: ${GATEWAY_ADMIN_KEY:?set GATEWAY_ADMIN_KEY in .env}
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    image: docker.io/library/postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: gateway
      # It goes into a URL, so keep to letters and digits.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gateway]
      interval: 5s
      start_period: 60s
    volumes:
      - postgres:/var/lib/postgresql/data

volumes:
  postgres:
