# Any x86-64 base with Python 3.11 to 3.13, its venv module, glibc 2.35 or newer, and apt or libatomic.
# Qualcomm's compiler is x86-64 only, so an Arm host builds and runs this image under emulation.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM --platform=linux/amd64 ${BASE_IMAGE} AS system
# Qualcomm's libraries need libatomic, which slim images leave out.
RUN ldconfig -p | grep -q libatomic.so.1 \
    || { apt-get update && apt-get install --yes --no-install-recommends libatomic1 \
         && rm -rf /var/lib/apt/lists/*; }

FROM system AS build
# scripts/install.sh reads this. Unset, it takes torch's CPU build; empty, the CUDA build.
ARG TORCH_SOURCE
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY requirements.txt .
COPY scripts/install.sh scripts/
RUN scripts/install.sh /opt/qexport \
    && rm -rf /opt/qexport/lib/python3*/site-packages/torch/include \
              /opt/qexport/lib/python3*/site-packages/torch/test
COPY pyproject.toml README.md LICENSE ./
COPY qexport qexport
RUN /opt/qexport/bin/pip install . && /opt/qexport/bin/pip check

FROM system
COPY --from=build /opt/qexport /opt/qexport
COPY configs /opt/qexport/configs
# Any --user can write to these. torch asks for a user name, which an unknown id does not have.
RUN install -d -m 1777 /cache /work
ENV PATH=/opt/qexport/bin:$PATH \
    HOME=/tmp \
    USER=qexport \
    HF_HOME=/cache/huggingface \
    QEXPORT_CACHE_DIR=/cache/qexport
# /cache holds downloads and stage results; /work holds your config and, under out/, the bundle.
VOLUME ["/cache", "/work"]
WORKDIR /work
USER 1000:1000
ENTRYPOINT ["qexport"]
CMD ["--help"]
