//! Catalog parsing: every tool is counted, the stored form round-trips, and headers match params.
//! The input also serves as the `params` of a call to each tool.

#![no_main]

use gateway_protocol::{
    MAX_RESPONSE_DEPTH, RawJson, RawObject,
    catalog::{Catalog, Tool},
    headers::ParamHeader,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(catalog) = Catalog::parse(text.into()) else { return };
    let document = RawObject::parse(text.to_owned(), MAX_RESPONSE_DEPTH).unwrap();
    let listed_tools = document.get("tools").and_then(RawJson::as_array).unwrap();
    let unread_reasons = document.decode_member::<Vec<String>>("unread").unwrap_or_default();
    assert_eq!(
        catalog.tools.len() + catalog.withheld_reasons.len(),
        listed_tools.len() + unread_reasons.len()
    );
    assert!(catalog.tools.is_sorted_by(|a, b| a.name < b.name));
    for tool in &catalog.tools {
        assert_eq!(catalog.find_tool(&tool.name).unwrap().list_index, tool.list_index);
        assert_eq!(
            Some(&tool.definition),
            listed_tools[tool.list_index].to_compact().as_object().as_ref()
        );
        check_tool(tool, &document);
    }

    let stored = Catalog::parse(catalog.get_document().into()).unwrap();
    assert!(!stored.differs_from(&catalog));
    assert_eq!(stored.get_document(), catalog.get_document());
});

fn check_tool(tool: &Tool, params: &RawObject) {
    assert!((1..=512).contains(&tool.name.len()));
    let summary = tool.get_summary();
    assert!(summary.chars().count() <= 121 && !summary.contains('\n'));
    let properties =
        tool.input_schema.as_object().and_then(|schema| schema.get_object("properties"));
    assert!(properties.unwrap_or_default().iter().all(|(name, _)| tool.has_parameter(name)));
    // Each header is checked separately, because two parameters may have the same header name.
    for header in &tool.param_headers {
        let headers: http::HeaderMap =
            ParamHeader::build_headers(std::slice::from_ref(header), params).collect();
        assert!(header.matches_params(&headers, params));
        assert_eq!(header.matches_params(&http::HeaderMap::new(), params), headers.is_empty());
    }
}
