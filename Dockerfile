# 3.12, because 3.13's strict X.509 checks refuse the CA of an EKS cluster first created at 1.16 or earlier.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/accelgate
ENV PATH=/opt/accelgate/bin:$PATH
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY webhook webhook
# accelgate never imports the Kubernetes client's asyncio copy or its typed APIs, so they go, with the libraries that
# only they need. The typed models stay, without bytecode. That more than halves the size.
RUN pip install --no-cache-dir --no-compile --constraint constraints.txt . \
    && pip uninstall --yes aiohttp aiohttp-retry aiohappyeyeballs aiosignal frozenlist multidict propcache yarl \
        pip setuptools \
    && cd /opt/accelgate/lib/python3*/site-packages \
    && rm -r kubernetes/aio kubernetes/client/api \
    && python -m compileall -q -x 'kubernetes/client/models/[a-z]' .

FROM ${BASE_IMAGE}
COPY --from=build /opt/accelgate /opt/accelgate
# The chart makes the root read-only, and on a base whose Python lacks memfd_create, loading a TLS key needs a file.
ENV PATH=/opt/accelgate/bin:$PATH PYTHONDONTWRITEBYTECODE=1 TMPDIR=/dev/shm
USER 65532:65532
EXPOSE 8080 9443
ENTRYPOINT ["accelgate"]
CMD ["serve", "--host=::"]
