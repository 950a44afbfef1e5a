from contextlib import closing

import numpy as np

from colibri_client.api.embedding_requests import Computed
from colibri_client.api.llama_server.rerank import RerankBody
from colibri_client.api.openai.embeddings import OpenAIEmbeddingBody
from colibri_client.embedding.batches import pool_batch
from colibri_client.engine.runner import Runner
from tests.support.encoders import QUERY, TEXTS


def loaded(model, threads=None, prefill_chunk=None):
    return closing(Runner(model, None, None, threads, prefill_chunk))


def respond(runner, body):
    inputs, vectors = body.inputs(runner), []
    while len(vectors) < len(inputs):
        vectors += pool_batch(runner, inputs, len(vectors))
    return body.response(runner, Computed(inputs, vectors))


def embed(runner, texts=TEXTS, **fields):
    response = respond(runner, OpenAIEmbeddingBody.parse({"input": texts, **fields}))
    return np.array([each["embedding"] for each in response["data"]], np.float32)


def in_order(results):
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def scores(runner, documents=TEXTS, query=QUERY, **fields):
    body = RerankBody.parse({"query": query, "documents": documents, **fields})
    return in_order(respond(runner, body)["results"])


def results_of(runner, texts=TEXTS):
    return scores(runner, texts) if runner.task == "reranking" else embed(runner, texts)
