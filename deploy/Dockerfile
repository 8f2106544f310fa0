# From the repository's root:  docker build -f deploy/Dockerfile -t plumbline .
#
# A reference on a GPU also needs libnvrtc and libcublasLt. For that, add
# --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# The base needs a shell: in a pod, the preStop hook signals Plumbline with `kill`.
FROM ${BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/LICENSE /usr/share/doc/plumbline/
COPY --from=build /source/target/release/plumbline /usr/local/bin/
# A new Docker volume takes its owner from the folder that it is mounted on.
RUN install -d -o 65532 -g 65532 /models /var/lib/plumbline
ENV HF_HOME=/models
USER 65532:65532
ENTRYPOINT ["plumbline"]
CMD ["--help"]
