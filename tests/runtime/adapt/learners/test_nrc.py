import torch
import torch.nn.functional as F

from sista_edge.runtime.adapt.learners.nrc import compute_neighborhood_scores, compute_nrc_loss


def test_neighborhood_scores_match_loop_reference():
    features = F.normalize(torch.randn(40, 6))
    scores = torch.randn(40, 3).softmax(1)

    def find_neighbors(i):
        return sorted(set(range(40)) - {i}, key=lambda j: -features[i] @ features[j])[:5]

    for i, actual in enumerate(compute_neighborhood_scores(torch.arange(40), features, scores)):
        expected = scores[i].clone()
        for j in find_neighbors(i):
            expected += (1 if i in find_neighbors(j) else 0.1) * scores[j]
            expected += 0.1 * sum(scores[k] for k in find_neighbors(j) if k != i)
        torch.testing.assert_close(actual, expected)


def test_loss_prefers_agreement_and_diversity():
    diverse = torch.eye(2)
    collapsed = torch.tensor([[1.0, 0], [1, 0]])
    assert compute_nrc_loss(diverse, diverse) < compute_nrc_loss(diverse, diverse.flip(0))
    assert compute_nrc_loss(diverse, diverse) < compute_nrc_loss(collapsed, collapsed)
