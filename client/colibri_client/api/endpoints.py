"""The paths that compute something, and the kind of request that each takes. The server and `batch` answer them."""

from colibri_client.api.anthropic.requests import MessageBody
from colibri_client.api.embedding_requests import PoolingBody
from colibri_client.api.llama_server.infill import InfillBody
from colibri_client.api.llama_server.rerank import RerankBody
from colibri_client.api.ollama.embed import OllamaEmbedBody, OllamaEmbeddingsBody
from colibri_client.api.ollama.requests import GenerateBody, OllamaChatBody
from colibri_client.api.openai.embeddings import OpenAIEmbeddingBody
from colibri_client.api.openai.requests import ChatBody, CompletionBody
from colibri_client.api.responses.requests import ResponsesBody
from colibri_client.api.shared_fields import Body

GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessageBody,
    "/v1/responses": ResponsesBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": GenerateBody,
    "/infill": InfillBody,
}
POOLING: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": OpenAIEmbeddingBody,
    "/v1/rerank": RerankBody,
    "/api/embed": OllamaEmbedBody,
    "/api/embeddings": OllamaEmbeddingsBody,
}
