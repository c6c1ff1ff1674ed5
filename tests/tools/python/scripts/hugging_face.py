"""Uses Hugging Face's Trainer with LoRA, and then Accelerate by itself. usage: hugging_face.py FOLDER"""

import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

folder = Path(sys.argv[1])
torch.manual_seed(0)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (50, 16))]
results: dict[str, Any] = {}


def gpt() -> GPT2LMHeadModel:
    torch.manual_seed(1)
    config = GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


for name, resume in (("trained", None), ("resumed", str(folder / "trained/checkpoint-3"))):
    arguments = TrainingArguments(
        folder / name,
        use_cpu=True,
        max_steps=6,
        optim="sgd",
        learning_rate=0.5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        logging_steps=1,
        disable_tqdm=True,
    )
    lora = get_peft_model(gpt(), LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"))
    trainer = Trainer(lora, arguments, train_dataset=data, eval_dataset=data[:11])
    trainer.train(resume)
    history = trainer.state.log_history
    results[name] = {
        key: [entry[key] for entry in history if key in entry] for key in ("loss", "eval_loss", "grad_norm")
    }
    torch.distributed.barrier()
    results[name]["adapter"] = load_file(folder / name / "checkpoint-6/adapter_model.safetensors")


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = gpt()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, 4, shuffle=True))
losses = []
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()))
accelerator.save_state(str(folder / "accelerate"))
accelerator.wait_for_everyone()
accelerator.load_state(str(folder / "accelerate"))
results["accelerate"] = {"losses": losses, "weights": load_file(folder / "accelerate/model.safetensors")}

if accelerator.is_main_process:
    torch.save(results, folder / "results.pt")
    assert type(trainer.model_wrapped) is type(model)
    print("ran on", type(model).__module__, torch.distributed.get_backend())
accelerator.end_training()
