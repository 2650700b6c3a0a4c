"""Connectors for vLLM: `Connector` stores KV blocks, and `EncoderConnector` encoder outputs."""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tensortier.vllm._connector import Connector
from tensortier.vllm._encoder import EncoderConnector

__all__ = ["Connector", "EncoderConnector"]

# vLLM's MultiConnector finds the class for a child's statistics only in this registry.
KVConnectorFactory.register_connector(Connector.__name__, __name__, Connector.__name__)
