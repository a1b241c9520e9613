//! Merges the responses of several providers into one list.

use std::sync::Arc;

use super::{Recommendation, RecommendationResponse, WeightedProvider};
use crate::servers::{ServerCandidate, ServerQuery};

/// If the best match is good, matches below this fraction of its score are dropped.
const MIN_RELATIVE_SCORE: f32 = 0.5;
/// The fraction of its own score that each further agreeing provider adds.
const DUPLICATE_MATCH_BOOST: f32 = 0.1;

pub type ProviderMatches<'a> = (&'a WeightedProvider, Vec<(Arc<ServerCandidate>, f32)>);

pub fn merge_matches(
    responses: &[ProviderMatches<'_>],
    min_score: f32,
    advice: &mut RecommendationResponse,
) {
    let max_weight =
        responses.iter().map(|(member, _)| member.weight).fold(f32::MIN_POSITIVE, f32::max);
    let weighted = responses.iter().flat_map(|(member, matches)| {
        let matches =
            matches.iter().filter(|(_, score)| *score >= min_score).take(ServerQuery::MAX_RESULTS);
        matches.map(|(server, score)| {
            (server, score.min(1.0) * member.weight / max_weight, &member.name)
        })
    });
    let mut weighted: Vec<_> = weighted.collect();
    weighted.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut merged: Vec<Recommendation> = Vec::new();
    for (server, score, provider) in weighted {
        match merged.iter_mut().find(|known| {
            known.server.is_same_server(server)
                && (!known.providers.contains(provider) || known.server == *server)
        }) {
            Some(known) if known.providers.contains(provider) => {}
            Some(known) => {
                known.score += DUPLICATE_MATCH_BOOST * score * (1.0 - known.score);
                known.providers.push(provider.clone());
                // The whole record is replaced, so that a name is never paired with another
                // server's package.
                if known.server.build_config_entry(None, None).is_err()
                    && server.build_config_entry(None, None).is_ok()
                {
                    known.server = server.clone();
                }
            }
            None => merged.push(Recommendation {
                server: server.clone(),
                score,
                providers: vec![provider.clone()],
            }),
        }
    }
    merged.sort_by(|a, b| b.score.total_cmp(&a.score));
    let threshold = merged.first().map_or(0.0, |best| best.score * MIN_RELATIVE_SCORE);
    merged.retain(|found| found.score >= threshold);

    for server in merged.iter().map(|found| &found.server) {
        for (labels, counts) in [
            (&server.categories, &mut advice.category_counts),
            (&server.tags, &mut advice.tag_counts),
        ] {
            labels.iter().for_each(|label| *counts.entry(label.to_lowercase()).or_default() += 1);
        }
    }
    advice.servers = merged;
}
