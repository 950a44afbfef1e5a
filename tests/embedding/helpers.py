from contextlib import closing

import numpy as np

from colibri_client.api.embedding_requests import Computed
from colibri_client.api.llama_server.rerank import RerankBody
from colibri_client.api.openai.embeddings import answer_embeddings
from colibri_client.embedding.batches import pool_all
from colibri_client.engine.runner import Runner
from tests.support.encoders import QUERY, TEXTS


def loaded(model, threads=None, prefill_chunk=None):
    return closing(Runner(model, None, None, threads, prefill_chunk))


def embed(runner, texts=TEXTS, **fields):
    response = answer_embeddings(runner, {"input": texts, **fields})
    return np.array([each["embedding"] for each in response["data"]], np.float32)


def in_order(results):
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def scores(runner, documents=TEXTS, query=QUERY, **fields):
    body = RerankBody.parse({"query": query, "documents": documents, **fields})
    inputs = body.inputs(runner)
    return in_order(body.response(runner, Computed(inputs, pool_all(runner, inputs)))["results"])


def results_of(runner, texts=TEXTS):
    return scores(runner, texts) if runner.task == "reranking" else embed(runner, texts)
