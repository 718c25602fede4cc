# The aegis-migrate command, for workers on more machines. From the top of the repository:
#   docker build -f playbooks/Dockerfile -t aegis-migrate .
FROM python:3.11-bookworm AS build
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in requirements.lock LICENSE *.md ./
COPY native native
COPY aegis_migrate aegis_migrate
RUN python -m venv /opt/aegis-migrate \
    && /opt/aegis-migrate/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/aegis-migrate /opt/aegis-migrate
ENV PATH=/opt/aegis-migrate/bin:$PATH
USER 65532:65532
# Mount the playbook here. No key or passphrase belongs in the image.
WORKDIR /playbook
ENTRYPOINT ["aegis-migrate"]
CMD ["--help"]
