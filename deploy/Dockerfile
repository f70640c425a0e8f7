# From the top of the repository:  docker build -f deploy/Dockerfile -t sidelane:0.3.0 .
# BASE is any image of Debian 12 or later, by tag or as NAME@sha256:DIGEST. The result holds only
# files from BASE and Sidelane. MICROMAMBA is any image with /bin/micromamba, which installs the
# compiler.
ARG BASE=debian:13-slim
ARG MICROMAMBA=mambaorg/micromamba:2

FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends binutils ca-certificates \
    libc6-dev ninja-build pkg-config libibverbs-dev librdmacm-dev ibverbs-providers libevent-dev \
    libnghttp2-dev libinih-dev libssl-dev musl-tools nftables
COPY --from=micromamba /bin/micromamba /usr/bin/
COPY deploy/lib/install-toolchain.sh /
RUN /install-toolchain.sh /opt/toolchain
ENV PATH=/opt/toolchain/bin:/usr/sbin:/usr/bin
COPY . /src
RUN cmake -S /src -B /build -G Ninja && cmake --build /build
RUN /src/deploy/lib/portable-preload.sh /image/usr/lib/sidelane
RUN /src/deploy/lib/check-glibc.sh 2.34 /build/libsidelane-preload.so && \
    install -Ds -t /image/usr/bin /build/sidelane && \
    install -Ds -t /image/usr/lib -m 644 /build/libsidelane-preload.so && \
    /src/deploy/lib/copy-with-libraries.sh /image /image/usr/bin/sidelane /usr/sbin/nft \
        /etc/libibverbs.d/* /usr/lib/*/libibverbs/*.so && \
    /src/deploy/lib/write-package-metadata.sh /image

FROM scratch
ARG BASE
ARG REVISION=""
ARG SOURCE=""
LABEL org.opencontainers.image.title="Sidelane" \
    org.opencontainers.image.description="Sidecar proxy that carries TCP and gRPC over RDMA" \
    org.opencontainers.image.version="0.3.0" \
    org.opencontainers.image.revision="${REVISION}" \
    org.opencontainers.image.source="${SOURCE}" \
    org.opencontainers.image.base.name="${BASE}"
COPY --from=build /image /
ENV PATH=/usr/bin:/usr/sbin
USER 65532:65532
ENTRYPOINT ["/usr/bin/sidelane"]
CMD ["run", "/etc/sidelane/sidelane.ini"]
