name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
      image: ${{ steps.read.outputs.image }}
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: Compare the tag with Cargo.toml
        id: read
        run: |
          version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but Cargo.toml says $version."
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  binaries:
    needs: version
    strategy:
      matrix:
        include:
          # The older Ubuntu, so that the binary also runs on Debian 12's C library.
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
      NAME: gateway-${{ needs.version.outputs.version }}-${{ matrix.target }}
      RUSTUP_TOOLCHAIN: "1.100"
      # The Windows runner has no assembler for the TLS library.
      AWS_LC_SYS_PREBUILT_NASM: "1"
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: Build
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET" --no-self-update
          cargo build --release --locked --bin gateway --target "$TARGET"
          "target/$TARGET/release/gateway" --version
      - name: Pack
        run: |
          mkdir dist "$NAME"
          cp LICENSE README.md CHANGELOG.md "$NAME"
          if [[ $RUNNER_OS == Windows ]]; then
            cp "target/$TARGET/release/gateway.exe" "$NAME"
            7z a "dist/$NAME.zip" "$NAME"
          else
            cp "target/$TARGET/release/gateway" "$NAME"
            tar -czf "dist/$NAME.tar.gz" "$NAME"
          fi
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  # Each architecture builds on its own kind of machine, since the build runs the gateway.
  images:
    needs: version
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.version.outputs.image }}
      VERSION: ${{ needs.version.outputs.version }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: Build both targets
        run: |
          labels=(
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
            --label "org.opencontainers.image.revision=$GITHUB_SHA"
            --label "org.opencontainers.image.version=$VERSION"
          )
          docker build "${labels[@]}" --target gateway --tag "$IMAGE:$VERSION-$ARCH" .
          docker build "${labels[@]}" --target browser --tag "$IMAGE:$VERSION-browser-$ARCH" .
      - name: Start each, and call a tool
        run: |
          for tag in "$VERSION-$ARCH" "$VERSION-browser-$ARCH"; do
            docker run --detach --name "$tag" --read-only --tmpfs /tmp --cap-drop ALL "$IMAGE:$tag"
            docker exec "$tag" curl -fsS --retry 30 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/readyz
            docker exec "$tag" gateway call mcp__time__get_current_time '{"timezone": "UTC"}'
            docker stop "$tag"
          done
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE:$VERSION-$ARCH"
          docker push "$IMAGE:$VERSION-browser-$ARCH"

  publish:
    needs: [version, binaries, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      IMAGE: ${{ needs.version.outputs.image }}
      VERSION: ${{ needs.version.outputs.version }}
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v7
        with: { path: dist, merge-multiple: true }
      - name: Join the architectures
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for variant in "" -browser; do
            tags=(--tag "$IMAGE:$VERSION$variant")
            [[ $VERSION == *-* ]] || tags+=(--tag "$IMAGE:latest$variant")
            docker buildx imagetools create "${tags[@]}" "$IMAGE:$VERSION$variant"-{amd64,arm64}
          done
      - name: Make the release
        working-directory: dist
        run: |
          sha256sum gateway-* > SHA256SUMS
          options=(--verify-tag --generate-notes)
          [[ $VERSION != *-* ]] || options+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${options[@]}" gateway-* SHA256SUMS
