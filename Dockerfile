FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask build

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git git-lfs openssh-client tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --user-group --create-home --home-dir /var/lib/stagehost stagehost
COPY --from=build /source/target/release/stagehost /usr/local/bin/stagehost
USER 10001
WORKDIR /var/lib/stagehost
VOLUME /var/lib/stagehost
ENV STAGEHOST_CONFIG=/etc/stagehost/stagehost.toml \
    STAGEHOST__DATA=/var/lib/stagehost/data \
    STAGEHOST__LISTEN=0.0.0.0:8081
EXPOSE 8081
# tini reaps what builds leave behind.
ENTRYPOINT ["tini", "--", "stagehost"]
CMD ["run"]
