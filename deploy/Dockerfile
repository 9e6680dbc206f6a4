# From the repository's root: docker build -f deploy/Dockerfile -t conformal-streamer .
FROM python:3.11.13-slim-bookworm AS base

FROM base AS build
COPY . /source
ARG EXTRAS=
RUN python -m venv /opt/streamer \
    && /opt/streamer/bin/pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRAS:+[$EXTRAS]}"

FROM base
RUN useradd --uid 10001 --create-home streamer \
    && install -d -o streamer /var/cache/numba
COPY --from=build /opt/streamer /opt/streamer
COPY deploy/feeder.py /app/deploy/feeder.py
ENV PATH=/opt/streamer/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/numba \
    STREAMER_METRICS__ADDRESS=0.0.0.0:9464
WORKDIR /app
USER 10001
# Numba's cache is specific to a CPU model. On another, the first start compiles again and adds to it,
# so the directory must stay writable.
RUN python -m streamer.warm_up
EXPOSE 9464
CMD ["streamer", "run"]
