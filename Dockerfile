# 3.12, because 3.13's strict X.509 checks refuse the CA of an EKS cluster first created at 1.16 or earlier.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/accelgate
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY webhook webhook
RUN /opt/accelgate/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && /opt/accelgate/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/accelgate /opt/accelgate
ENV PATH=/opt/accelgate/bin:$PATH PYTHONDONTWRITEBYTECODE=1
USER 65532:65532
EXPOSE 8080 9443
ENTRYPOINT ["accelgate"]
CMD ["serve", "--host=0.0.0.0"]
