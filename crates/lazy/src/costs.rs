//! The token cost of one task under each exposure: the tool list, the steps that find the tool,
//! and its call. The tool's result is the same under each exposure, so it is excluded.

use gateway_core::{
    Caller, RawJson, RawObject,
    catalog::{CatalogView, ToolTarget},
};

use crate::{
    Exposure, NameTable, SearchError, SearchRequest, ToolLister, list_all_tools,
    listing::build_tool_definition,
    meta_tools::format_activation_message,
    names::ActivationTool,
    search::ToolSearch,
    search_response::render_search_response,
    tokens::{count_tokens, count_tool_tokens},
};

pub struct SampleRequest {
    pub query: String,
    pub target: ToolTarget,
    pub arguments: RawJson,
}

pub struct TaskCost {
    /// With every tool listed, as without the gateway.
    pub baseline: usize,
    pub search: usize,
    /// If false, `search` includes a second search.
    pub is_found_in_first_search: bool,
    pub activate: usize,
    pub direct: usize,
    pub single_server: usize,
}

pub struct CostEstimator<'a> {
    pub lister: &'a ToolLister,
    pub search: &'a ToolSearch,
    pub view: &'a CatalogView,
    pub caller: &'a Caller,
}

impl CostEstimator<'_> {
    pub async fn compute_task_costs(
        &self,
        requests: &[SampleRequest],
    ) -> Result<Vec<TaskCost>, SearchError> {
        let names = self.lister.context.get_name_table(self.view);
        let count_list_tokens =
            |exposure| count_tool_tokens(&self.lister.list_tools(self.view, self.caller, exposure));
        let baseline_tokens = count_tool_tokens(&list_all_tools(&names, self.view));
        let search_list_tokens = count_list_tokens(&Exposure::Search);
        let activate_list_tokens = count_list_tokens(&Exposure::Activate);
        let direct_list_tokens = count_list_tokens(&Exposure::Direct);

        let mut costs = Vec::new();
        for SampleRequest { query, target, arguments } in requests {
            let name = names.get_tool_name(target);
            let (mut search_tokens, entries) = self.compute_search_cost(&names, query).await?;
            let entry = entries
                .iter()
                .find(|entry| entry.get_str("name").as_deref() == Some(name.as_str()));
            // A model can write the call from a signature, but not from a name alone.
            if entry
                .is_none_or(|entry| entry.get("inputSchema").or(entry.get("signature")).is_none())
            {
                search_tokens += self.compute_search_cost(&names, &name).await?.0;
            }

            let server_name = &target.server.name;
            let single_server = Exposure::Server(server_name.clone());
            let server_tools = self.list_server_tools(&names, server_name, &single_server);
            let call = build_call_json(&name, arguments.clone());
            let call_tokens = count_tokens(call.as_text());
            let generic_call_tokens =
                count_tokens(build_call_json(&names.call_tool, call).as_text());
            let activation_tokens = self.compute_activation_cost(&names, server_name);
            costs.push(TaskCost {
                baseline: baseline_tokens + call_tokens,
                search: search_list_tokens + search_tokens + generic_call_tokens,
                is_found_in_first_search: entry.is_some(),
                activate: activate_list_tokens + activation_tokens + call_tokens,
                direct: direct_list_tokens + call_tokens,
                single_server: count_tool_tokens(&server_tools) + call_tokens,
            });
        }
        Ok(costs)
    }

    fn list_server_tools(
        &self,
        names: &NameTable,
        server_name: &str,
        exposure: &Exposure,
    ) -> Vec<RawObject> {
        let view = self.view.with_server_filter(server_name);
        view.list_targets()
            .map(|target| {
                build_tool_definition(
                    &self.lister.context.settings.load(),
                    names,
                    &target,
                    self.caller,
                    exposure,
                )
            })
            .collect()
    }

    /// Counts the activation call, its response, and the tools that it adds to the list.
    fn compute_activation_cost(&self, names: &NameTable, server_name: &str) -> usize {
        let tools = self.list_server_tools(names, server_name, &Exposure::Activate);
        let tool_name = names.get_activation_tool_name(ActivationTool::Activate, server_name);
        let call = build_call_json(&tool_name, RawJson::EMPTY_OBJECT);
        let response =
            format_activation_message(names, server_name, tools.len(), &Exposure::Activate);
        count_tokens(call.as_text()) + count_tokens(&response) + count_tool_tokens(&tools)
    }

    /// Returns the tokens of a search call and its response, and the response's entries.
    async fn compute_search_cost(
        &self,
        names: &NameTable,
        query: &str,
    ) -> Result<(usize, Vec<RawObject>), SearchError> {
        let result = self.search.search_tools(self.view, &SearchRequest::new(query)).await?;
        let response = render_search_response(&self.lister.context, self.view, result).await;
        let call =
            build_call_json(&names.search, RawObject::new().with_member("query", query).into());
        let token_count = count_tokens(call.as_text()) + count_tokens(&response);
        let response = RawObject::parse(response, usize::MAX).unwrap_or_default();
        Ok((token_count, response.get_objects("tools")))
    }
}

fn build_call_json(name: &str, arguments: RawJson) -> RawJson {
    RawObject::new().with_member("name", name).with_member("arguments", arguments).into()
}
