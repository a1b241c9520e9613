//! Scoring functions that tool search and server search share.

/// Approximately the BM25 score of one matching rare word.
const BM25_NORMALIZATION_OFFSET: f32 = 5.0;

/// Normalizes to 0..=1 by the query's best score. If that score is low, all are scaled down.
pub fn normalize_bm25(bm25: f32, best: f32) -> f32 {
    bm25 / (best + BM25_NORMALIZATION_OFFSET)
}

/// The indexes of the `count` highest scores, best first. The lower index wins a tie.
pub fn select_top_indices(
    mut places: Vec<usize>,
    count: usize,
    score: impl Fn(usize) -> f32,
) -> Vec<usize> {
    let best_first = |a: &usize, b: &usize| score(*b).total_cmp(&score(*a)).then(a.cmp(b));
    if places.len() > count {
        places.select_nth_unstable_by(count, best_first);
        places.truncate(count);
    }
    places.sort_unstable_by(best_first);
    places
}

/// The cosine of two unit vectors. It sums in 16 lanes, so the compiler can use SIMD instructions.
pub fn compute_cosine_similarity(a: &[f32], b: &[f32]) -> Option<f32> {
    let ((a_lanes, a_rest), (b_lanes, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut lanes = [0.0; 16];
    for (a, b) in a_lanes.iter().zip(b_lanes) {
        for lane in 0..16 {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    (a.len() == b.len()).then(|| {
        lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
    })
}

/// The normalized weighted sum of vectors. It is never a zero vector and never contains NaN.
pub fn compute_normalized_sum<'a>(
    parts: impl IntoIterator<Item = (f32, &'a [f32])>,
) -> Option<Vec<f32>> {
    let mut sum = Vec::new();
    for (weight, vector) in parts {
        if sum.is_empty() {
            sum = vec![0.0; vector.len()];
        } else if sum.len() != vector.len() {
            return None;
        }
        sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += weight * value);
    }
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    length.is_normal().then(|| sum.into_iter().map(|value| value / length).collect())
}
