"""GLM-5 and its MTP head in plain float64 NumPy, with keys and values formed in full. transformers has no MTP head."""

import numpy as np


class Glm:
    def __init__(self, config, weights):
        self.config, self.weights = config, {name: values.astype(np.float64) for name, values in weights.items()}

    def norm(self, name, x):
        scale = (x**2).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(scale) * self.weights[f"{name}.weight"]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def mlp(self, name, x):
        gate = self.linear(f"{name}.gate_proj", x)
        return self.linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * self.linear(f"{name}.up_proj", x))

    def rotate(self, x):
        """[position, head, value]"""
        frequencies = self.config["rope_theta"] ** -(np.arange(0, x.shape[2], 2) / x.shape[2])
        turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
        return np.concatenate([turned.real, turned.imag], axis=2)

    def choose_positions(self, name, x, latent):
        rotary, causal = self.config["qk_rope_head_dim"], np.tri(len(x), dtype=bool)
        key = self.linear(f"{name}.wk", x)
        key = (key - key.mean(axis=1, keepdims=True)) / np.sqrt(key.var(axis=1, keepdims=True) + 1e-6)
        key = (key * self.weights[f"{name}.k_norm.weight"] + self.weights[f"{name}.k_norm.bias"])[:, None]
        query = self.linear(f"{name}.wq_b", latent).reshape(len(x), -1, key.shape[2])
        query, key = (np.dstack([self.rotate(each[..., :rotary]), each[..., rotary:]]) for each in (query, key))
        scores = np.einsum("th,ths->ts", self.linear(f"{name}.weights_proj", x), np.maximum(query @ key[:, 0].T, 0))
        ranks = np.argsort(np.argsort(np.where(causal, -scores, np.inf), axis=1, kind="stable"), axis=1)
        return causal & (ranks < self.config["index_topk"])

    def attend(self, name, x, is_seen):
        heads, rank, plain = map(self.config.get, ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"))
        latent = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x))
        if f"{name}.indexer.wk.weight" in self.weights:
            is_seen = self.choose_positions(f"{name}.indexer", x, latent)
        query = self.linear(f"{name}.q_b_proj", latent).reshape(len(x), heads, -1)
        down = self.linear(f"{name}.kv_a_proj_with_mqa", x)
        both = self.linear(f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", down[:, :rank]))
        key, value = np.split(both.reshape(len(x), heads, -1), [plain], axis=2)
        scores = np.einsum("thd,shd->hts", query[..., :plain], key)
        scores += np.einsum("thd,sd->hts", self.rotate(query[..., plain:]), self.rotate(down[:, None, rank:])[:, 0])
        shares = np.exp(scores / np.sqrt(query.shape[2])) * is_seen
        attended = np.einsum("hts,shd->thd", shares / shares.sum(axis=2, keepdims=True), value)
        return self.linear(f"{name}.o_proj", attended.reshape(len(x), -1)), is_seen

    def mix(self, name, x):
        if f"{name}.gate.weight" not in self.weights:
            return self.mlp(name, x)
        scores, total = 1 / (1 + np.exp(-self.linear(f"{name}.gate", x))), self.mlp(f"{name}.shared_experts", x)
        order = np.argsort(-scores - self.weights[f"{name}.gate.e_score_correction_bias"], axis=1)
        for token, chosen in enumerate(order[:, : self.config["num_experts_per_tok"]]):
            for expert in chosen:
                share = 2.5 * scores[token, expert] / scores[token, chosen].sum()
                total[token] += share * self.mlp(f"{name}.experts.{expert}", x[token])
        return total

    def layers(self, numbers, x):
        is_seen = np.tri(len(x), dtype=bool)
        for name in (f"model.layers.{number}" for number in numbers):
            attended, is_seen = self.attend(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x), is_seen)
            x = x + attended
            x = x + self.mix(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return x

    def states(self, tokens):
        embedded = self.weights["model.embed_tokens.weight"][tokens]
        return self.norm("model.norm", self.layers(range(self.config["num_hidden_layers"]), embedded))

    def draft_logits(self, tokens, count):
        """Greedy guesses at what follows `tokens`, the last of which the model has not taken in yet."""
        number, states, tokens = self.config["num_hidden_layers"], self.states(tokens[:-1]), list(tokens)
        name = f"model.layers.{number}"
        for _ in range(count):
            embedded = self.norm(f"{name}.enorm", self.weights["model.embed_tokens.weight"][tokens[1:]])
            joined = self.linear(f"{name}.eh_proj", np.hstack([embedded, self.norm(f"{name}.hnorm", states)]))
            states = np.vstack([states, self.norm(f"{name}.shared_head.norm", self.layers([number], joined))[-1]])
            yield (logits := self.linear("lm_head", states[-1]))
            tokens.append(int(logits.argmax()))
