# One gateway behind TLS. It needs ./config/gateway.toml and ./.env: see docs/deployment.md.
name: gateway

services:
  gateway:
    image: ${IMAGE:-localhost/gateway}
    build: ..
    restart: unless-stopped
    # Also brings in the secrets that the config names.
    env_file: .env
    environment:
      GATEWAY_PUBLIC_URL: https://${DOMAIN:?set DOMAIN in .env}
      GATEWAY_TRUSTED_PROXIES: '["${SUBNET:-172.29.80.0/24}"]'
      GATEWAY_SHUTDOWN_GRACE_MS: "30000"
    # The grace, 10 s to stop servers and flush, and 5 s to spare.
    stop_grace_period: 45s
    volumes:
      - data:/data
      # The directory, because a mounted file stays as it was when an editor replaces it.
      - type: bind
        source: ./config
        target: /etc/gateway
        read_only: true
        bind: { create_host_path: false }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  caddy:
    image: docker.io/library/caddy:2
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN}
    ports: ["80:80", "443:443"]
    # On `down`, Caddy stops first, and lets the requests that it carries finish.
    depends_on: [gateway]
    stop_grace_period: 30s
    volumes:
      - ./caddy:/etc/caddy:ro
      - certificates:/data

networks:
  default:
    ipam:
      config:
        - subnet: ${SUBNET:-172.29.80.0/24}

volumes:
  data:
  certificates:
