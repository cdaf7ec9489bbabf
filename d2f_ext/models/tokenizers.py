"""Opens a checkpoint's tokenizer without remote code."""

from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

# AutoTokenizer would read the model's config, which for these models is remote code.
TOKENIZER_CLASSES = {
    "DreamTokenizer": Qwen2Tokenizer,  # the same algorithm under another name
    "PreTrainedTokenizerFast": PreTrainedTokenizerFast,
    "TokenizersBackend": PreTrainedTokenizerFast,
}


def load_tokenizer(name: str, **hub_options: Any) -> Any:
    named_class = get_tokenizer_config(name, **hub_options).get("tokenizer_class")
    tokenizer = TOKENIZER_CLASSES.get(named_class, AutoTokenizer).from_pretrained(
        name, padding_side="left", trust_remote_code=False, **hub_options
    )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def end_of_turn_id(tokenizer: Any) -> int | None:
    """The special token that the chat template puts right after an answer, if there is one."""
    if not tokenizer.chat_template:
        return None
    answer = "The answer"
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": answer}]
    after = tokenizer.apply_chat_template(chat, tokenize=False).partition(answer)[2]
    following = tokenizer.encode(after.strip(), add_special_tokens=False)[:1]
    return next((token for token in following if token in tokenizer.added_tokens_decoder), None)
