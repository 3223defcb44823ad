from verl_like.models.score_head import ScoreHead, get_backbone
