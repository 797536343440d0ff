# This file has not been built or run. From the specjax folder:
#   docker build -f docker/rocm.Dockerfile -t specjax .
#   docker run --device /dev/kfd --device /dev/dri --group-add video --ipc host -v specjax:/cache specjax doctor --check
#   docker run (the same) -p 127.0.0.1:8000:8000 -p 127.0.0.1:50051:50051 specjax serve MODEL --host 0.0.0.0
ARG BASE=rocm/dev-ubuntu-24.04:7.2-complete
FROM ${BASE}

RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-venv && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m venv /opt/specjax && /opt/specjax/bin/pip install --no-cache-dir "/src[rocm]"

# A missing GPU is an error. Downloads and compiled rounds go to the volume.
ENV PATH=/opt/specjax/bin:$PATH JAX_PLATFORMS=rocm XDG_CACHE_HOME=/cache
VOLUME /cache
WORKDIR /cache
EXPOSE 8000 50051
ENTRYPOINT ["specjax"]
