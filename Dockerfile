# docker build --build-arg NGC_TAG=26.06-py3 -t megatron-hotpath .
ARG NGC_TAG=26.06-py3
FROM nvcr.io/nvidia/pytorch:${NGC_TAG}

ARG MEGATRON_CORE=0.21.0

COPY . /opt/megatron-hotpath
RUN /opt/megatron-hotpath/docker/install.sh /opt/megatron-hotpath "megatron-core==${MEGATRON_CORE}"

WORKDIR /opt/megatron-hotpath
