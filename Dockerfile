# The last target is the CPU image; `--target gpu` adds Intel's OpenCL runtime.
# The base is Debian or Ubuntu with python3 (3.11 or newer) and venv. For the GPU it must offer intel-opencl-icd.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM $BASE_IMAGE AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN apt-get update && apt-get install -y --no-install-recommends binutils locales
# ONNX Runtime's text operators, as in scikit-learn's TF-IDF, need this locale. Without its package it takes 3 MB.
RUN localedef --no-archive -i en_US -f UTF-8 en_US.UTF-8
# Without the system's packages, a venv refuses `pip install --user`.
RUN python3 -m venv --system-site-packages /opt/corkage
COPY requirements.lock docker/trim.py /build/
RUN /opt/corkage/bin/pip install --no-deps --no-compile --ignore-installed -r /build/requirements.lock \
 && /opt/corkage/bin/python /build/trim.py /accelerators

FROM dependencies AS application
COPY pyproject.toml README.md LICENSE /build/
COPY server /build/server
COPY client /build/client
RUN /opt/corkage/bin/pip install --no-deps --prefix /application /build

FROM $BASE_IMAGE AS runtime
# OVMS's users write their health checks with curl.
RUN apt-get update \
 && apt-get install -y --no-install-recommends curl \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=dependencies /usr/lib/locale/en_US.utf8 /usr/lib/locale/en_US.utf8
# The home is open to all, since `docker run -u` may name any user.
RUN groupadd --gid 5000 ovms \
 && useradd --uid 5000 --gid ovms --groups video,users --home-dir /home/ovms --shell /bin/bash ovms \
 && install -d -o ovms -g ovms -m 1777 /home/ovms \
 && mkdir -p /ovms/bin /ovms/lib \
 && ln -s /opt/corkage/bin/corkage /ovms/bin/ovms
# Owned by ovms, so that a derived image can run pip as that user or as root.
COPY --from=dependencies --chown=5000:5000 /opt/corkage /opt/corkage
COPY --from=application --chown=5000:5000 /application /opt/corkage
COPY config.json docker/healthcheck.py /usr/share/corkage/
COPY examples/iris.onnx /usr/share/corkage/examples/
# A checkout made under a strict umask would leave these to root alone.
RUN chmod -R a+rX /usr/share/corkage
# This is where OVMS's command lines look for it, with --cpu_extension.
RUN ln -s /opt/corkage/lib/python*/site-packages/openvino_tokenizers/lib/libopenvino_tokenizers.so /ovms/lib/
ENV PATH=/opt/corkage/bin:/ovms/bin:$PATH:/home/ovms/.local/bin HOME=/home/ovms \
    PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 OPENVINO_TELEMETRY_OPTOUT=1
# A container's loopback cannot be reached from outside, and `docker run -p` decides who gets in.
ENV CORKAGE_BIND_ADDRESS=0.0.0.0
EXPOSE 8000 9000
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m \
    CMD ["/opt/corkage/bin/python", "/usr/share/corkage/healthcheck.py"]
ENTRYPOINT ["corkage"]
CMD ["--config_path", "/usr/share/corkage/config.json"]

FROM runtime AS gpu
RUN apt-get update \
 && apt-get install -y --no-install-recommends intel-opencl-icd \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=dependencies --chown=5000:5000 /accelerators /opt/corkage
USER 5000

FROM runtime AS cpu
USER 5000
