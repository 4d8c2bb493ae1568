# The image of every node. From the project's folder:
#   pip wheel --no-deps --wheel-dir dist PATH/TO/raytune-ft
#   docker build --file clusters/Dockerfile --tag YOUR-REGISTRY/raytune-ft:latest .
# It needs no CUDA base image: on Linux, torch brings CUDA's libraries, and the node brings the driver.
FROM python:3.11-slim-bookworm

# Triton compiles with gcc, the cluster launcher copies with rsync over ssh, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# The autoscaler on the head starts nodes through the cloud's client.
COPY dist/raytune_ft-*.whl /tmp/wheel/
RUN pip install --no-cache-dir /tmp/wheel/*.whl boto3 cryptography google-api-python-client && rm -r /tmp/wheel

# For a KubeRay RayJob, which uploads nothing. `raytune-ft submit` brings its own files.
COPY jobs /project/jobs
COPY data /project/data
WORKDIR /project

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0
