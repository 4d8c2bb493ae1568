from raytune_ft.pipeline.model_lookup import find_model
from raytune_ft.pipeline.scoring import sampler_for
from raytune_ft.rollouts.loop import answer


def greedy_answer(model, max_new_tokens):
    return answer(sampler_for(find_model(model), max_new_tokens), ["Question:"])[0].answers
