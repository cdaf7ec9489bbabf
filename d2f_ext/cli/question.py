"""What the user asks: a prompt or a chat, with its images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from d2f_ext.prompts import Chat, Encoded, Prompter, open_image

IMAGE_TOKEN = "<|image_pad|>"
MAX_ASPECT_RATIO = 200  # Qwen2.5-VL's image processor refuses more, without naming the file
# Undecodable bytes reach Python as surrogates, and UTF-16 read as UTF-8 is full of NULs.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def check_text(text: str) -> None:
    if NOT_TEXT.search(text):
        raise ValueError("the text is not valid UTF-8; save or convert it as UTF-8")


def check_image(path: str) -> None:
    size = open_image(path).size
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ValueError(f"the image {path} has one side over {MAX_ASPECT_RATIO} times the other")


def user_turn(text: str, image_count: int) -> Chat:
    if not image_count or IMAGE_TOKEN in text:
        return [{"role": "user", "content": text}]
    parts = [*[{"type": "image"}] * image_count, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


@dataclass(frozen=True)
class Question:
    """Images go where the prompt has image tokens or image parts, or else before the text."""

    prompt: str | Chat
    images: Sequence[str] = ()

    def check(self) -> None:
        """Everything that can be known without the model."""
        if not self.prompt:
            raise ValueError("the prompt is empty")
        check_text(self._text())
        if (places := self._text().count(IMAGE_TOKEN)) not in (0, len(self.images)):
            raise ValueError(f"the prompt has {places} image tokens for {len(self.images)} images")
        for path in self.images:
            check_image(path)

    def encode(self, prompter: Prompter, chat: bool) -> Encoded:
        from jinja2 import TemplateError

        images, prompt = [open_image(path) for path in self.images], self.prompt
        if isinstance(prompt, str) and chat:
            prompt = user_turn(prompt, 0)
        if not isinstance(prompt, str) and not prompter.tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it takes only plain prompts")
        try:
            if IMAGE_TOKEN not in self._text():
                return prompter.encode(prompt, images, chat=False)
            if isinstance(prompt, str):
                return prompter.encode_text(prompt, images, add_bos=True)
            text = prompter.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(f"the chat template rejects the messages: {error}") from error
        return prompter.encode_text(text, images)

    def _text(self) -> str:
        """All of the text, with an image token for each image part."""
        if isinstance(self.prompt, str):
            return self.prompt
        contents = [turn["content"] for turn in self.prompt]
        return "".join(
            x if isinstance(x, str) else "".join(part.get("text", IMAGE_TOKEN) for part in x)
            for x in contents
        )
