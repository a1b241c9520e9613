# Adds Chromium: see docs/browser.md.
#   docker compose -f compose.yaml -f compose.browser.yaml up -d
services:
  gateway:
    image: ${BROWSER_IMAGE:-localhost/gateway:browser}
    build: { context: .., target: browser }
