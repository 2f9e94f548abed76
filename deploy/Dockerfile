# From the repository's root: docker build -f deploy/Dockerfile -t kubectl-vigil:0.2.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package kubectl-vigil

# Not a bare image, so that handlers can be shell scripts.
FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/kubectl-vigil /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["kubectl-vigil"]
