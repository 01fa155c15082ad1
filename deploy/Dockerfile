# From the repository's root: docker build -f deploy/Dockerfile -t tandem .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path controlplane/cli --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/tandem --create-home tandem
COPY --from=build /out/bin/tandem /usr/local/bin/
USER 10001
WORKDIR /var/lib/tandem
ENTRYPOINT ["tandem"]
