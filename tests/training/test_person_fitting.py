import pytest
import torch

from toughen.models.heads.legacy_person_head import LegacyPersonHead
from toughen.models.heads.person_head import DEFAULT_THRESHOLD
from toughen.models.serialization import _build_frozen_head
from toughen.training.head_fitting import FeatureTable
from toughen.training.person_fitting import estimate_threshold, find_duplicate_identities, fit_person_head
from toughen.training.tasks.people import PEOPLE

EMBEDDING_DIM, MAP_DIM, VIEW_COUNT = 50, 8, 30


def sample_faces(identities, is_occluded=False, noise=0.6):
    """Occlusion adds large noise to the first ten embedding columns, and shifts the maps."""
    occlusion = torch.as_tensor(is_occluded).float().expand(len(identities))[:, None]
    embeddings = identities + noise * torch.randn_like(identities)
    embeddings[:, :10] += occlusion * (1 + 2 * torch.randn(len(identities), 10))
    return torch.cat([embeddings, 0.2 * torch.randn(len(identities), MAP_DIM) + 2 * occlusion], dim=1)


def fit_head(images, references, with_views=False, class_count=None):
    person_count = len(images)
    labels = torch.arange(person_count).repeat(1 + VIEW_COUNT * with_views)
    rows = torch.arange(len(labels))
    views = sample_faces(images[labels[person_count:], :EMBEDDING_DIM], rows[person_count:] // person_count % 2, 0.4)
    table = FeatureTable(torch.cat([images, views]), rows, labels, labels, labels, labels, rows >= person_count)
    block_widths = {"main": EMBEDDING_DIM, "maps": MAP_DIM}
    return fit_person_head(table, class_count or person_count, block_widths, PEOPLE.head_candidates[0], references)


def sample_identities(count):
    return torch.randn(count, EMBEDDING_DIM)


def compute_scores(head, faces):
    return head.compute_logits_and_scores(faces).scores["combined"]


def measure_acceptance(head, faces):
    return float((compute_scores(head, faces) <= DEFAULT_THRESHOLD).float().mean())


@pytest.fixture
def references():
    return sample_faces(sample_identities(48))


@pytest.mark.parametrize("person_count", [1, 2, 10, 100])
def test_known_faces_are_accepted_and_strangers_are_rejected(references, person_count):
    identities = sample_identities(person_count)
    head = fit_head(sample_faces(identities), references, with_views=True)
    assert measure_acceptance(head, sample_faces(identities.repeat(200 // person_count, 1))) > 0.9
    assert measure_acceptance(head, sample_faces(sample_identities(1000))) < 0.05


def test_scores_do_not_depend_on_the_scale_or_offset_of_the_features(references):
    images, queries = sample_faces(sample_identities(10)), sample_faces(sample_identities(20))
    expected = compute_scores(fit_head(images, references), queries)
    scaled_head = fit_head(7 * images + 3, 7 * references + 3)
    assert compute_scores(scaled_head, 7 * queries + 3) == pytest.approx(expected, abs=1e-3)


def test_enrolled_relatives_tighten_the_threshold_for_other_relatives(references):
    families = sample_identities(12)

    def sample_relatives(count):
        return 0.75 * families.repeat(count, 1) + 0.66 * sample_identities(12 * count)

    enrolled = sample_relatives(4)
    head, strangers = fit_head(sample_faces(enrolled), references), sample_faces(sample_relatives(50))
    unrelated_head = fit_head(sample_faces(sample_identities(48)), references)
    assert measure_acceptance(head, strangers) < 0.1
    head.margins, head.crowding_limit = unrelated_head.margins, unrelated_head.crowding_limit
    assert measure_acceptance(head, strangers) > 0.2


def test_a_face_between_two_people_scores_worse_than_one_as_far_from_only_one(references):
    images = sample_faces(sample_identities(10))
    offset = 0.49 * (images[1] - images[0])
    between, beside = compute_scores(
        fit_head(images, references), torch.stack([images[0] + offset, images[0] - offset])
    )
    assert between > beside + 0.05


def test_renders_raise_the_acceptance_of_occluded_faces_and_keep_strangers_out(references):
    identities = sample_identities(40)
    images, occluded = sample_faces(identities), sample_faces(identities.repeat(10, 1), is_occluded=True)
    head, baseline = fit_head(images, references, with_views=True), fit_head(images, references)
    assert measure_acceptance(head, occluded) > measure_acceptance(baseline, occluded) + 0.3
    assert measure_acceptance(head, sample_faces(sample_identities(1000), is_occluded=True)) < 0.05
    assert head(sample_faces(identities)).argmax(dim=1).tolist() == list(range(40))


def test_a_class_without_images_is_never_predicted(references):
    head = fit_head(sample_faces(sample_identities(5)), references, with_views=True, class_count=6)
    logits, scores = head.compute_logits_and_scores(sample_faces(0.3 * sample_identities(200), is_occluded=True))
    assert logits.argmax(dim=1).max() < 5
    assert all(values.isfinite().all() for values in scores.values())


def test_only_the_person_who_is_enrolled_twice_is_a_duplicate(references):
    identities = sample_identities(30)
    identities[17] = identities[3]
    assert find_duplicate_identities(fit_head(sample_faces(identities, noise=0.5), references)) == [(3, 17)]


def test_the_estimated_threshold_rises_with_the_acceptance_rate():
    assert estimate_threshold(0.8) < estimate_threshold(0.95) == DEFAULT_THRESHOLD < estimate_threshold(0.99)


def test_a_stored_head_without_margins_scores_by_distance():
    tensors = {
        "people": torch.eye(2, 128),
        "allowances": torch.zeros(2),
        "gate": torch.zeros(128),
        "gate_bias": torch.zeros(()),
        "centre": torch.zeros(128),
        "whitening": torch.eye(128),
        "means": torch.eye(2, 128),
    }
    head = _build_frozen_head(tensors)
    assert isinstance(head, LegacyPersonHead)
    assert compute_scores(head, 0.6 * torch.eye(1, 128)).item() == pytest.approx(0.4)
