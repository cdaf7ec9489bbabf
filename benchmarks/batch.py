"""Times a queue of requests, ragged and of equal lengths, beside stock PyTorch's static batches."""

import random
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import d2f_ext
from benchmarks import floors, timing
from benchmarks.report import Report, Row, argument_parser
from benchmarks.schedule import BLOCK, CAVEAT, ScheduledD2F
from benchmarks.shapes import add_model_arguments, chosen_model
from benchmarks.stock_decoding import StockDecoder, add_stock_arguments, time_stock_decoders


class Queue(NamedTuple):
    prompts: list[Tensor]
    answer_lengths: list[int]


def result(name: str, queue: Queue, seconds: float) -> Row:
    return {"contender": name, "seconds": seconds, "tokens/s": sum(queue.answer_lengths) / seconds}


def time_ours(model: Any, queue: Queue, at_a_time: int, matrix_rate: float) -> Row:
    def generate(count: int) -> tuple[float, ScheduledD2F]:
        padded = pad_sequence(queue.prompts[:count], batch_first=True, padding_value=-1)
        decoder, start = ScheduledD2F(answer_lengths=queue.answer_lengths), time.perf_counter()
        model.generate(
            padded,
            attention_mask=padded >= 0,
            decoder=decoder,
            max_new_tokens=max(queue.answer_lengths),
            max_batch_size=at_a_time,
            eos_token_id=[],
            progress=False,
        )
        return time.perf_counter() - start, decoder

    generate(2)
    with timing.nvtx_range("d2f_ext", queue.prompts[0].device):
        seconds, decoder = generate(len(queue.prompts))
    tokens = sum(plan.end - plan.begin for _, plan in decoder.log)
    head_rows = sum(len(block.positions) for _, plan in decoder.log for block in plan.blocks)
    achieved = floors.matrix_operations(model, tokens, head_rows) / seconds
    return result("d2f_ext", queue, seconds) | {"of the matrix rate": achieved / matrix_rate}


def stock_rows(queue: Queue, at_a_time: int, name: str, stock: StockDecoder) -> list[Row]:
    """A static batch runs until its longest answer ends, which nobody knows beforehand."""
    list(islice(stock.diffuse(queue.prompts[:at_a_time], BLOCK), 4))
    start = time.perf_counter()
    for first in range(0, len(queue.prompts), at_a_time):
        rows = slice(first, first + at_a_time)
        list(stock.diffuse(queue.prompts[rows], max(queue.answer_lengths[rows])))
    return [result(f"(b) stock PyTorch, {name}", queue, time.perf_counter() - start)]


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    add_model_arguments(parser)
    add_stock_arguments(parser)
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--at-a-time", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=(100, 1500))
    parser.add_argument("--new-tokens", type=int, nargs=2, default=(32, 256))
    arguments = parser.parse_args(argv)
    count, at_a_time, device = arguments.requests, arguments.at_a_time, arguments.device
    if count % at_a_time:
        parser.error("--requests must be a multiple of --at-a-time")
    report, (model, described) = Report(arguments), chosen_model(arguments)

    def queue(prompt_lengths: list[int], answer_lengths: list[int]) -> Queue:
        vocabulary = model.config.mask_token_id
        prompts = [torch.randint(vocabulary, (n,), device=device) for n in prompt_lengths]
        return Queue(prompts, [-(-n // BLOCK) * BLOCK for n in answer_lengths])

    rng, ranges = random.Random(0), (arguments.prompt_tokens, arguments.new_tokens)
    queues = {
        "Ragged": queue(*([rng.randint(*span) for _ in range(count)] for span in ranges)),
        "Equal": queue(*([sum(span) // 2] * count for span in ranges)),
    }
    matrix_rate = timing.matrix_rate(device, model.dtype)
    d2f_ext.patch(model)
    ours = {kind: time_ours(model, one, at_a_time, matrix_rate) for kind, one in queues.items()}
    d2f_ext.unpatch(model)

    for kind, one in queues.items():
        length = max(map(len, one.prompts)) + max(one.answer_lengths)
        measure = partial(stock_rows, one, at_a_time)
        rows = [ours[kind], *time_stock_decoders(model, at_a_time, length, arguments, measure)]
        for row in rows:
            row["time over ours"] = row["seconds"] / ours[kind]["seconds"]
        report.table(
            f"{kind} lengths, {count} requests, {at_a_time} at a time; {described}; {CAVEAT}", rows
        )


if __name__ == "__main__":
    main()
