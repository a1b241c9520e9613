# docker build -t gateway .
# docker build -t gateway:browser --target browser .
#
# Both bases must be the same Debian release, because the binary links to its C library.
ARG RUST_IMAGE=docker.io/library/rust:1.100-bookworm
ARG NODE_IMAGE=docker.io/library/node:26-bookworm-slim

FROM ${RUST_IMAGE} AS compile
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY config config
COPY crates crates
RUN cargo build --release --locked --bin gateway \
    && mv target/release/gateway /gateway \
    && rm -rf target

FROM ${NODE_IMAGE} AS system
RUN apt-get update -qq \
    && apt-get install -qq -y --no-install-recommends ca-certificates curl git python3 \
    && rm -rf /var/lib/apt/lists/*

# The makers of ONNX Runtime and of uv both publish their builds as wheels.
FROM system AS wheels
ARG ONNXRUNTIME_VERSION=1.32.0
ARG UV_VERSION=0.14.1
RUN apt-get update -qq \
    && apt-get install -qq -y --no-install-recommends python3-pip \
    && pip install --quiet --no-cache-dir --no-deps --only-binary :all: --target /wheels \
        "onnxruntime==${ONNXRUNTIME_VERSION}" "uv==${UV_VERSION}" \
    && mkdir /onnxruntime \
    && cd /wheels/onnxruntime \
    && cp capi/libonnxruntime.so.* /onnxruntime/libonnxruntime.so \
    && cp LICENSE ThirdPartyNotices.txt /onnxruntime/

# The gateway downloads the model, against its own checksums, once it has a tool to embed. A server that
# waits for a personal secret has one, and is never started. A failed download would only fall back to
# keywords, so the last line looks for the file that arrives last.
FROM system AS model
ARG HF_ENDPOINT=https://huggingface.co
COPY --from=compile /gateway /usr/local/bin/
WORKDIR /fetch
RUN echo 'servers.any = { command = "true", env = { KEY = "${user:KEY}" } }' > gateway.toml \
    && GATEWAY_DATA_DIR=data gateway search "some words" \
    && mv data/models/all-MiniLM-L6-v2 /model \
    && chmod -R a+rX /model \
    && test -s /model/onnx/model_quantized.onnx

# Programs go under /usr, which confined servers may read.
FROM system AS runtime
RUN groupadd --gid 10001 gateway \
    && useradd --uid 10001 --gid 10001 --no-log-init --no-create-home --home-dir /data gateway \
    && install -d -o 10001 -g 10001 -m 700 /data
COPY --from=wheels /wheels/bin/uv /wheels/bin/uvx /usr/local/bin/
COPY --from=wheels /onnxruntime /opt/onnxruntime
COPY --from=model /model /opt/all-MiniLM-L6-v2
COPY config/starter.toml /etc/gateway/gateway.toml
COPY LICENSE /usr/share/doc/gateway/
# These are variables and not flags, so that a command under `docker exec` finds the same store.
ENV GATEWAY_PROFILE=web \
    GATEWAY_CONFIG=/etc/gateway/gateway.toml \
    GATEWAY_DATA_DIR=/data \
    GATEWAY_SEARCH__MODEL_DIR=/opt/all-MiniLM-L6-v2 \
    ORT_DYLIB_PATH=/opt/onnxruntime/libonnxruntime.so \
    LANG=C.UTF-8
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD listen=${GATEWAY_LISTEN:-8080}; curl -fsS --noproxy '*' "http://127.0.0.1:${listen##*:}/readyz"
# The gateway is its own init, so Node's entry script has nothing to add.
ENTRYPOINT []
CMD ["gateway", "serve", "--profile", "web"]

FROM runtime AS browser
ARG PLAYWRIGHT_MCP_VERSION=0.0.79
RUN apt-get update -qq \
    && apt-get install -qq -y --no-install-recommends chromium fonts-liberation \
    && npm install --global --ignore-scripts --no-audit --no-fund --cache /tmp/npm \
        "@playwright/mcp@${PLAYWRIGHT_MCP_VERSION}" \
    && rm -rf /var/lib/apt/lists/* /tmp/*
COPY deploy/browser/chromium-policy.json /etc/chromium/policies/managed/gateway.json
COPY deploy/browser/browser-server /usr/local/bin/
COPY --from=compile /gateway /usr/local/bin/
USER 10001:10001

# Last, so that it is the default target.
FROM runtime AS gateway
COPY --from=compile /gateway /usr/local/bin/
USER 10001:10001
