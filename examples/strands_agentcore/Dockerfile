# AgentCore runs ARM64 images only. From the repository's root:
#   docker buildx build --platform linux/arm64 -f examples/strands_agentcore/Dockerfile -t orders .
FROM python:3.12-slim

WORKDIR /build
COPY pyproject.toml README.md ./
COPY src src
COPY adapters adapters
RUN pip install --no-cache-dir ".[strands]" bedrock-agentcore && useradd --create-home agent

USER agent
WORKDIR /home/agent
COPY examples/strands_agentcore/agent.py .

# Without DOCKER_CONTAINER, the app may listen on loopback only.
ENV DOCKER_CONTAINER=1 PYTHONUNBUFFERED=1
EXPOSE 8080
CMD ["python", "agent.py"]
