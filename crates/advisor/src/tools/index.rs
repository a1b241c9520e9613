//! The search index: one segment for each catalog, rebuilt only when its server changes.

use std::{collections::HashMap, sync::Arc};

use gateway_core::catalog::CatalogSnapshot;
use parking_lot::Mutex;

use super::segment::IndexSegment;
use crate::{examples::ExampleSettings, queries::ExamplesByHash};

pub type IndexSegments = Vec<Arc<IndexSegment>>;

pub struct ToolIndex {
    settings: ExampleSettings,
    servers: Mutex<HashMap<String, ServerIndex>>,
}

#[derive(Default)]
struct ServerIndex {
    /// A server has several segments when users have catalogs of their own.
    segments: IndexSegments,
    generated_examples: ExamplesByHash,
}

impl ToolIndex {
    pub fn new(settings: ExampleSettings) -> Self {
        Self { settings, servers: Mutex::default() }
    }

    pub fn get_or_build_segments(&self, snapshot: &CatalogSnapshot) -> IndexSegments {
        let mut servers = self.servers.lock();
        let segments = snapshot.entries().iter().filter_map(|entry| {
            let server = &entry.server;
            let catalog = entry.catalog.as_ref()?;
            let ServerIndex { segments, generated_examples } =
                servers.entry(server.name.clone()).or_default();
            let is_match = |segment: &&Arc<IndexSegment>| {
                Arc::ptr_eq(&segment.catalog, catalog) && segment.server == *server
            };
            Some(segments.iter().find(is_match).cloned().unwrap_or_else(|| {
                let segment = Arc::new(IndexSegment::new(
                    server.clone(),
                    catalog.clone(),
                    &self.settings,
                    generated_examples,
                    segments.last().map(|old| &**old),
                ));
                segments.retain(|old| !Arc::ptr_eq(&old.catalog, catalog));
                segments.push(segment.clone());
                segment
            }))
        });
        let segments = segments.collect();
        servers.retain(|_, server| {
            server.segments.retain(|segment| Arc::strong_count(&segment.catalog) > 1);
            !server.segments.is_empty()
        });
        segments
    }

    pub fn list_segments(&self) -> IndexSegments {
        self.servers.lock().values().flat_map(|server| &server.segments).cloned().collect()
    }

    /// Rebuilds the segments of the server that have a tool for which `examples` were written.
    pub fn add_generated_examples(&self, server_name: &str, examples: ExamplesByHash) {
        let mut servers = self.servers.lock();
        let Some(ServerIndex { segments, generated_examples }) = servers.get_mut(server_name)
        else {
            return;
        };
        generated_examples.extend(examples);
        for segment in segments {
            let is_generated = |(_, hash): (_, &str)| generated_examples.contains_key(hash);
            if segment.list_tools_without_examples().any(is_generated) {
                *segment = Arc::new(IndexSegment::new(
                    segment.server.clone(),
                    segment.catalog.clone(),
                    &self.settings,
                    generated_examples,
                    Some(segment),
                ));
            }
        }
    }
}
