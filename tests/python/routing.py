"""What an unsplit model's routers do with a batch: their load, their loss and their bias."""

import torch


def routers_of(model):
    """By block."""
    return {
        int(name.split(".")[-3]): module
        for name, module in model.named_modules()
        if type(module).__name__.lower().endswith("topkrouter")
    }


def sequence_wise_loss(logits, choices):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one layer. transformers has none."""
    tokens, experts = logits.shape
    scores = logits.sigmoid()
    shares = (scores / scores.sum(1, keepdim=True)).mean(0)
    chosen = torch.bincount(choices.flatten(), minlength=experts)
    return (chosen * experts / (choices.shape[1] * tokens) * shares).sum()


def route(model, batch):
    """Each block's tokens by expert, and the mean of the samples' auxiliary losses."""
    routers, outputs, losses = routers_of(model), {}, []
    hooks = [
        router.register_forward_hook(lambda *call, block=block: outputs.update({block: call[2]}))
        for block, router in routers.items()
    ]
    load = dict.fromkeys(routers, 0)
    for sample in batch:
        ids = torch.tensor([sample["input_ids"]])
        loss = getattr(model(ids, use_cache=False, output_router_logits=True), "aux_loss", None)
        if loss is None:
            loss = sum(sequence_wise_loss(each[0], each[2]) for each in outputs.values())
        losses.append(loss)
        for block, (logits, _, choices) in outputs.items():
            load[block] += torch.bincount(choices.flatten(), minlength=logits.shape[1])
    for hook in hooks:
        hook.remove()
    return load, sum(losses) / len(losses)


def update_biases(model, load, size):
    for block, router in routers_of(model).items():
        router.e_score_correction_bias += size * (load[block].double().mean() - load[block]).sign()
