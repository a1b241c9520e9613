CREATE TABLE access_version (
    version bigint NOT NULL
);
CREATE TABLE audit (
    id text NOT NULL,
    holder text NOT NULL,
    first_at bigint NOT NULL,
    last_at bigint NOT NULL,
    entry_count bigint NOT NULL,
    bytes bigint NOT NULL,
    entries text NOT NULL
);
CREATE TABLE baselines (
    server text NOT NULL,
    fingerprint text NOT NULL
);
CREATE TABLE catalogs (
    server text NOT NULL,
    fingerprint text NOT NULL,
    scope text NOT NULL,
    document text NOT NULL,
    read_at bigint NOT NULL
);
CREATE TABLE credentials (
    user_id text NOT NULL,
    server text NOT NULL,
    encrypted text NOT NULL,
    version bigint NOT NULL,
    claimed_until bigint NOT NULL
);
CREATE TABLE format_versions (
    version bigint NOT NULL
);
CREATE TABLE homes (
    user_id text NOT NULL,
    process_id text NOT NULL,
    url text NOT NULL
);
CREATE TABLE keys (
    id text NOT NULL,
    user_id text NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    sha256 text NOT NULL,
    parent text NOT NULL,
    audience text NOT NULL,
    generation bigint NOT NULL,
    rotated_at bigint NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint,
    revoked_at bigint,
    last_used_at bigint
);
CREATE TABLE known_tools (
    server text NOT NULL,
    digest text NOT NULL,
    tool text NOT NULL,
    definition text NOT NULL,
    is_approved bigint NOT NULL,
    seen_at bigint NOT NULL
);
CREATE TABLE lessons (
    user_id text NOT NULL,
    model text NOT NULL,
    server text NOT NULL,
    tool text NOT NULL,
    searches bigint NOT NULL,
    updated_at bigint NOT NULL,
    vector_sum bytea NOT NULL
);
CREATE TABLE orders (
    server text NOT NULL,
    action text NOT NULL,
    serial bigint NOT NULL
);
CREATE TABLE processes (
    id text NOT NULL,
    heartbeat_at bigint NOT NULL,
    status text NOT NULL
);
CREATE TABLE settings (
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE tasks (
    id text NOT NULL,
    user_id text NOT NULL,
    server text NOT NULL,
    tool text NOT NULL,
    process_id text NOT NULL,
    status text NOT NULL,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    is_tool_error bigint NOT NULL,
    ending_bytes bigint NOT NULL,
    ending text NOT NULL
);
CREATE TABLE usage (
    minute bigint NOT NULL,
    process_id text NOT NULL,
    figures text NOT NULL
);
CREATE TABLE users (
    id text NOT NULL,
    name text NOT NULL,
    group_names text NOT NULL,
    created_at bigint NOT NULL,
    oidc_subject text,
    oidc_signed_in_at bigint,
    disabled_at bigint
);
CREATE TABLE vectors (
    model text NOT NULL,
    text_sha256 text NOT NULL,
    vector bytea NOT NULL
);
INSERT INTO access_version VALUES (41);
INSERT INTO audit VALUES ('519706d31d4d8c07', '(operator)', 1799407716282, 1799407716282, 1, 129, '{"at":1799407716282,"event":"user.create","outcome":"ok","user":"admin","client":"command line","target":"ada","detail":"staff"}
');
INSERT INTO audit VALUES ('f6e3ffa503009c2c', '(operator)', 1799407716302, 1799407716302, 1, 139, '{"at":1799407716302,"event":"key.create","outcome":"ok","user":"admin","client":"command line","target":"865476517447","detail":"for ada"}
');
INSERT INTO audit VALUES ('5a9cfdd228e349ac', '(operator)', 1799407716374, 1799407716374, 1, 129, '{"at":1799407716374,"event":"user.create","outcome":"ok","user":"admin","client":"command line","target":"bob","detail":"staff"}
');
INSERT INTO audit VALUES ('dc6f989a762d3a44', '(operator)', 1799407716398, 1799407716398, 1, 139, '{"at":1799407716398,"event":"key.create","outcome":"ok","user":"admin","client":"command line","target":"34aa524dfdf7","detail":"for bob"}
');
INSERT INTO audit VALUES ('3deb39f15ba1d540', '(operator)', 1799407716462, 1799407716462, 1, 132, '{"at":1799407716462,"event":"user.create","outcome":"ok","user":"admin","client":"command line","target":"eve","detail":"visitors"}
');
INSERT INTO audit VALUES ('c6665a8ddc237aa8', '(operator)', 1799407716486, 1799407716486, 1, 139, '{"at":1799407716486,"event":"key.create","outcome":"ok","user":"admin","client":"command line","target":"5a3ba9677b23","detail":"for eve"}
');
INSERT INTO audit VALUES ('9b4c453e4c4aa4e2', '(operator)', 1799407716546, 1799407716546, 1, 134, '{"at":1799407716546,"event":"user.create","outcome":"ok","user":"admin","client":"command line","target":"disabled","detail":"staff"}
');
INSERT INTO audit VALUES ('ca9cc46b7d417d28', '(operator)', 1799407716570, 1799407716570, 1, 144, '{"at":1799407716570,"event":"key.create","outcome":"ok","user":"admin","client":"command line","target":"69c65c6050de","detail":"for disabled"}
');
INSERT INTO audit VALUES ('0f8ce34975f3ad1d', '(operator)', 1799407716654, 1799407716654, 1, 139, '{"at":1799407716654,"event":"key.create","outcome":"ok","user":"admin","client":"command line","target":"b54f27c1007c","detail":"for ada"}
');
INSERT INTO audit VALUES ('b58930ddb3759dc1', '(operator)', 1799407716729, 1799407716729, 1, 120, '{"at":1799407716729,"event":"key.revoke","outcome":"ok","user":"admin","client":"command line","target":"b54f27c1007c"}
');
INSERT INTO audit VALUES ('9034c69b0052f3f0', '(operator)', 1799407716802, 1799407716802, 1, 118, '{"at":1799407716802,"event":"user.disable","outcome":"ok","user":"admin","client":"command line","target":"disabled"}
');
INSERT INTO audit VALUES ('980186ef8bc064b4', '(operator)', 1799407717620, 1799407717620, 1, 133, '{"at":1799407717620,"event":"tools.approve","outcome":"ok","user":"admin","client":"command line","server":"held","detail":"whoami"}
');
INSERT INTO audit VALUES ('ffd5f113418bc5d7', '(operator)', 1799407718043, 1799407718043, 1, 145, '{"at":1799407718043,"event":"tools.approve","outcome":"ok","user":"admin","client":"command line","server":"held_with_secret","detail":"whoami"}
');
INSERT INTO audit VALUES ('90cf7124a1acaf6b', '405337defcd19da0', 1799407717442, 1799407718400, 3, 535, '{"at":1799407717442,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","server":"held","target":"echo","micros":41213,"bytes_in":105,"bytes_out":40}
{"at":1799407717855,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","server":"held_with_secret","target":"echo","micros":37501,"bytes_in":117,"bytes_out":40}
{"at":1799407718400,"event":"sign_in","outcome":"ok","user":"ada","key":"b39b9abb4be2","address":"127.0.0.1","detail":"with key 865476517447"}
');
INSERT INTO audit VALUES ('0fe8248de6b7403c', '(system)', 1799407717499, 1799407717897, 2, 232, '{"at":1799407717499,"event":"tools.changed","outcome":"held","server":"held","detail":"count, shell, whoami"}
{"at":1799407717897,"event":"tools.changed","outcome":"held","server":"held_with_secret","detail":"count, shell, whoami"}
');
INSERT INTO audit VALUES ('a2991c29110d33b2', '(operator)', 1799407718998, 1799407718998, 1, 136, '{"at":1799407718998,"event":"catalog.publish","outcome":"ok","user":"admin","client":"command line","server":"forge","detail":"1 tool"}
');
INSERT INTO audit VALUES ('420d4b566b02cd8b', '405337defcd19da0', 1799407718437, 1799407719431, 6, 1122, '{"at":1799407718437,"event":"credential.give","outcome":"ok","user":"ada","key":"b39b9abb4be2","address":"127.0.0.1","server":"forge"}
{"at":1799407718802,"event":"credential.give","outcome":"ok","user":"ada","key":"b39b9abb4be2","address":"127.0.0.1","server":"desk"}
{"at":1799407719056,"event":"oauth.consent","outcome":"ok","user":"ada","key":"b39b9abb4be2","client":"Editor","address":"127.0.0.1","target":"9cf0fef69c2a","detail":"http://127.0.0.1:18471"}
{"at":1799407719069,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","server":"notes","target":"shell","micros":54270,"bytes_in":217,"bytes_out":40}
{"at":1799407719127,"event":"tools/call","outcome":"task","user":"ada","key":"865476517447","address":"127.0.0.1","server":"notes","target":"sleep","task":"ac0691bb63e4455e0813875be3a4f996","micros":7821,"bytes_in":143,"bytes_out":233}
{"at":1799407719431,"event":"task.end","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","server":"notes","target":"sleep","task":"ac0691bb63e4455e0813875be3a4f996","micros":304809,"bytes_in":143,"bytes_out":51}
');
INSERT INTO audit VALUES ('f231911d441f2515', '405337defcd19da0', 1799407719138, 1799407719590, 5, 1034, '{"at":1799407719138,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","target":"async_get_task_result","task":"ac0691bb63e4455e0813875be3a4f996","micros":306163,"bytes_in":92,"bytes_out":51}
{"at":1799407719448,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","target":"mcp__router__search_and_activate","micros":19503,"bytes_in":104,"bytes_out":580}
{"at":1799407719471,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","server":"notes","target":"whoami","micros":3145,"bytes_in":108,"bytes_out":339}
{"at":1799407719480,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","target":"mcp__router__search_and_activate","micros":8132,"bytes_in":104,"bytes_out":580}
{"at":1799407719590,"event":"tools/call","outcome":"ok","user":"ada","key":"865476517447","address":"127.0.0.1","target":"mcp__router__search_and_activate","micros":11081,"bytes_in":104,"bytes_out":580}
');
INSERT INTO baselines VALUES ('held', 'b0bc5131c693d6b3aa95334bed489defdf80b1ceb999fcc312835f037b4279a6');
INSERT INTO baselines VALUES ('notes', '72c65c14316aebdc39ebe15407859e0c35e89e179f74a153bd14e1387a17cf28');
INSERT INTO baselines VALUES ('held_with_secret', '81b0e0e7fe0aff4d8615b165c06b44565b2b9d63000a63787c32d2cc9895339b');
INSERT INTO baselines VALUES ('forge', 'd6695d5e0b288639835a2cbff899a96af0a2c979310008fb4cffd34f37de7260');
INSERT INTO baselines VALUES ('desk', '40781975e2c1fbd8f6a24880f68a8674c239ec8761536a290750b37ec2622553');
INSERT INTO catalogs VALUES ('notes', '72c65c14316aebdc39ebe15407859e0c35e89e179f74a153bd14e1387a17cf28', '', '{"protocolVersion":"2025-11-25","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"fixture","version":"1"},"instructions":"A mock.","tools":[{"name":"echo","description":"echo","inputSchema":{"type":"object"}},{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}},{"name":"sleep","description":"sleep","inputSchema":{"type":"object"}},{"name":"shell","description":"shell","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407717037);
INSERT INTO catalogs VALUES ('held', 'b0bc5131c693d6b3aa95334bed489defdf80b1ceb999fcc312835f037b4279a6', '', '{"protocolVersion":"2025-11-25","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"fixture","version":"1"},"instructions":"A mock.","tools":[{"name":"echo","description":"echo","inputSchema":{"type":"object"}},{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}},{"name":"shell","description":"shell","inputSchema":{"type":"object"}},{"name":"count","description":"changed","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407717549);
INSERT INTO catalogs VALUES ('held_with_secret', '81b0e0e7fe0aff4d8615b165c06b44565b2b9d63000a63787c32d2cc9895339b', '', '{"protocolVersion":"2025-11-25","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"fixture","version":"1"},"instructions":"A mock.","tools":[{"name":"echo","description":"echo","inputSchema":{"type":"object"}},{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}},{"name":"shell","description":"shell","inputSchema":{"type":"object"}},{"name":"count","description":"changed","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407717976);
INSERT INTO catalogs VALUES ('forge', 'd6695d5e0b288639835a2cbff899a96af0a2c979310008fb4cffd34f37de7260', '405337defcd19da0', '{"protocolVersion":"2025-11-25","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"fixture","version":"1"},"instructions":"A mock.","tools":[{"name":"echo","description":"echo","inputSchema":{"type":"object"}},{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407718532);
INSERT INTO catalogs VALUES ('desk', '40781975e2c1fbd8f6a24880f68a8674c239ec8761536a290750b37ec2622553', '405337defcd19da0', '{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"tools":[{"name":"whoami","inputSchema":{"type":"object"}},{"name":"leak","inputSchema":{"type":"object"}},{"name":"only_ada","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407718854);
INSERT INTO catalogs VALUES ('forge', 'd6695d5e0b288639835a2cbff899a96af0a2c979310008fb4cffd34f37de7260', '', '{"protocolVersion":"2025-11-25","tools":[{"name":"echo","description":"echo","inputSchema":{"type":"object"}}],"besideTools":{}}', 1799407718994);
INSERT INTO credentials VALUES ('405337defcd19da0', 'forge', 'qRDd4L4zl6QMG8eg1eV2tQxR3Z9nrhoklwQ2sllJkv87u_6JGYe-crTL6AuCPCmJHj5wmPe6ZVOuJNxzMN7X029oZo1FE-ZlQz3Y4LvLijGWhs4oVNZuf8seBIyseVI9I3xqsWqnqMXhbLMN1dZXvXrEWLaimFrdsRzJEOetAo1N_n26x5jtSlwNDx29zAkn1OQgU8_s42Kn_gW3HtXukMriIgORzkzD3G-qWZOXQI8NyLHBquGhLIt68G0MXSJR8N4efEA', 1799407718428000, 0);
INSERT INTO credentials VALUES ('405337defcd19da0', 'desk', 'BnKGgpfJscofq9vxbcg4-e3Pfpvte6fFgXPR57YF2VJbc0pjkN3ghwtW7Yp9uGkyFAHgZTnx-DdVVURWu3c0MqeDeN2ZjS0D8ePsADgn3yVffGc5TXXmSKbWNcvSUe30fmVqrTQcViUkXGR3T6hKXAnoDXEYAHoGtY1rv8ee8WPyqnGbIlMmePrWYXnpMv35SPsLSMWEOgCQXv-RRb6Lz4mjNFgtFd7TBCHSBb61knLSYxBD2Lbx_MdW63ioro05h4GFP5f0aKpCOtoJKAOGwnbZvwYuxeCUObO9DgZnab9qXIc3dqVmxLuJgdS12275xw1Aw1ukhLCK-YrNic3bHdeOn0m_za_9jgPFHUg4_f7OK3XpAsJNmgtBHxyzDQAYQeWNuk30Ljt4q8FfYRmCqqsNfQaPN8CL8PPOootYz8W8m9q2wE_UFludwb9ZI3oJnMHW430XZ4qNoYqEtc9yFh_KrFireyolDZ2p5Ztg866lF4vkxNHKcaiRhGbpmbCsSwktHQ', 1799407718788000, 0);
INSERT INTO format_versions VALUES (1);
INSERT INTO homes VALUES ('405337defcd19da0', '25cd6a257c5b1a66', 'http://127.0.0.1:34195');
INSERT INTO keys VALUES ('865476517447', '405337defcd19da0', 'api', '', '52bc597b7826fa5deafb7c55553fb12c30be596f60790f979461eadb2211ee1f', '', '', 0, 0, 1799407716286, NULL, NULL, NULL);
INSERT INTO keys VALUES ('34aa524dfdf7', '30bce009b646fe48', 'api', '', 'ba8e67ae642d26a04b5d1dff471d8725de0b0e52faab794ba9396c57382a80ec', '', '', 0, 0, 1799407716380, NULL, NULL, NULL);
INSERT INTO keys VALUES ('5a3ba9677b23', 'cf2609d411a56286', 'api', '', 'efc72d5a33616c05ec4585495251a9929fa6f925b71c1e8efd9b5efed854676d', '', '', 0, 0, 1799407716467, NULL, NULL, NULL);
INSERT INTO keys VALUES ('69c65c6050de', '48310107115b8436', 'api', '', 'cae1c2a1d58ee8cb5452822999240138c20a487a85f2a250893b480892e827be', '', '', 0, 0, 1799407716552, NULL, NULL, NULL);
INSERT INTO keys VALUES ('b54f27c1007c', '405337defcd19da0', 'api', 'revoked', '6914206b0f922d2ffa94e4f2106989244f526f554c54a34463ee762597fa3e99', '', '', 0, 0, 1799407716644, NULL, 1799407716727, NULL);
INSERT INTO keys VALUES ('admin', 'admin', 'api', 'made at the first start', 'bc6dea9967583c08be0651c179ac67c3603b0f3db1301a41b06ac5c04454ffa4', '', '', 0, 0, 1799407717415, NULL, NULL, NULL);
INSERT INTO keys VALUES ('b39b9abb4be2', '405337defcd19da0', 'browser', 'browser at 127.0.0.1', '5c079457a4c4c2b6b30d6d4305bfa9a53ae4cf8402cb18b86dfca8822392e590', '865476517447', '', 0, 0, 1799407718379, 4102444800000, NULL, NULL);
INSERT INTO keys VALUES ('9cf0fef69c2a', '405337defcd19da0', 'grant', 'Editor', 'b9d002a827b4bae1108788f1cbbb8c3361faffa1cf76ea2735cdcd67e548f9ac', '865476517447', '', 1, 1799407719061, 1799407719031, 4102444800000, NULL, NULL);
INSERT INTO known_tools VALUES ('held', 'd24678eb14e5bcaa0d86cb874d0bb782914ab7ee38a49b90c144cfee6c4f3f8b', 'count', '{"name":"count","description":"count","inputSchema":{"type":"object"}}', 1, 1799407716994);
INSERT INTO known_tools VALUES ('held', '5fc570d2fdda5c1b9bffafc8becc9e59a976a451e1bf9be342ce9a3464122674', 'echo', '{"name":"echo","description":"echo","inputSchema":{"type":"object"}}', 1, 1799407716995);
INSERT INTO known_tools VALUES ('notes', '5fc570d2fdda5c1b9bffafc8becc9e59a976a451e1bf9be342ce9a3464122674', 'echo', '{"name":"echo","description":"echo","inputSchema":{"type":"object"}}', 1, 1799407717016);
INSERT INTO known_tools VALUES ('notes', 'b6a6d00fa58ebd3298f07014d425f9a162d40d286f6a3bd0fbbf04b62e4249b4', 'shell', '{"name":"shell","description":"shell","inputSchema":{"type":"object"}}', 1, 1799407717017);
INSERT INTO known_tools VALUES ('notes', '8cb4c51ea6492a829d3bf7ac10ce6177d2c826c85c5a5253e49b0459a16b7038', 'sleep', '{"name":"sleep","description":"sleep","inputSchema":{"type":"object"}}', 1, 1799407717017);
INSERT INTO known_tools VALUES ('notes', '46489bdb5cf9406fb2e38003cd21fc33ab69ca32b07029802a6a86b433154fc8', 'whoami', '{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}}', 1, 1799407717017);
INSERT INTO known_tools VALUES ('held_with_secret', 'd24678eb14e5bcaa0d86cb874d0bb782914ab7ee38a49b90c144cfee6c4f3f8b', 'count', '{"name":"count","description":"count","inputSchema":{"type":"object"}}', 1, 1799407717025);
INSERT INTO known_tools VALUES ('held_with_secret', '5fc570d2fdda5c1b9bffafc8becc9e59a976a451e1bf9be342ce9a3464122674', 'echo', '{"name":"echo","description":"echo","inputSchema":{"type":"object"}}', 1, 1799407717025);
INSERT INTO known_tools VALUES ('held', 'ee144ca305f8a2c2ca9585bce305afb19e20e18238e6a1ba431319e7442d72c6', 'count', '{"name":"count","description":"changed","inputSchema":{"type":"object"}}', 0, 1799407717486);
INSERT INTO known_tools VALUES ('held', 'b6a6d00fa58ebd3298f07014d425f9a162d40d286f6a3bd0fbbf04b62e4249b4', 'shell', '{"name":"shell","description":"shell","inputSchema":{"type":"object"}}', 0, 1799407717486);
INSERT INTO known_tools VALUES ('held', '46489bdb5cf9406fb2e38003cd21fc33ab69ca32b07029802a6a86b433154fc8', 'whoami', '{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}}', 1, 1799407717486);
INSERT INTO known_tools VALUES ('held_with_secret', 'ee144ca305f8a2c2ca9585bce305afb19e20e18238e6a1ba431319e7442d72c6', 'count', '{"name":"count","description":"changed","inputSchema":{"type":"object"}}', 0, 1799407717895);
INSERT INTO known_tools VALUES ('held_with_secret', 'b6a6d00fa58ebd3298f07014d425f9a162d40d286f6a3bd0fbbf04b62e4249b4', 'shell', '{"name":"shell","description":"shell","inputSchema":{"type":"object"}}', 0, 1799407717895);
INSERT INTO known_tools VALUES ('held_with_secret', '46489bdb5cf9406fb2e38003cd21fc33ab69ca32b07029802a6a86b433154fc8', 'whoami', '{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}}', 1, 1799407717895);
INSERT INTO known_tools VALUES ('forge', '46489bdb5cf9406fb2e38003cd21fc33ab69ca32b07029802a6a86b433154fc8', 'whoami', '{"name":"whoami","description":"whoami","inputSchema":{"type":"object"}}', 1, 1799407718503);
INSERT INTO known_tools VALUES ('desk', 'dbdb8d8846fd5ac234f4ce16bb765c31184995512fc2266de6327e4f21ba7a73', 'leak', '{"name":"leak","inputSchema":{"type":"object"}}', 1, 1799407718834);
INSERT INTO known_tools VALUES ('desk', 'd418b1514ca813d0f991837e66f1a9c522ddcd33a032d0251249ac6fd0b937e8', 'only_ada', '{"name":"only_ada","inputSchema":{"type":"object"}}', 1, 1799407718835);
INSERT INTO known_tools VALUES ('desk', '687ac24a75b73028d47e3dcacea22f2a341bc7ebc735c38fffcba7ac779851d7', 'whoami', '{"name":"whoami","inputSchema":{"type":"object"}}', 1, 1799407718835);
INSERT INTO known_tools VALUES ('forge', '5fc570d2fdda5c1b9bffafc8becc9e59a976a451e1bf9be342ce9a3464122674', 'echo', '{"name":"echo","description":"echo","inputSchema":{"type":"object"}}', 1, 1799407718498);
INSERT INTO lessons VALUES ('405337defcd19da0', 'ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', 'notes', 'whoami', 1, 1799407719483, '\x87483e3f46412b3f00000000');
INSERT INTO settings VALUES ('signing_key', 'jxuCjxDwSJ9JEzZluhrPwFZFhlco-I2LIUHS4YpX7A30x82fERU-w9krRqnGwUa88obh0aiVp_-rZvuPZOGuzNUMcPOFHNNkUZdIdYA5GNiyVZLJlXLM6ab0dIYpNg');
INSERT INTO tasks VALUES ('ac0691bb63e4455e0813875be3a4f996', '405337defcd19da0', 'notes', 'sleep', '25cd6a257c5b1a66', 'completed', 1799407719130, 1799407719432, 2114767719432, 0, 61, '{"result":{"content":[{"type":"text","text":"slept ünï"}]}}');
INSERT INTO usage VALUES (29990128, '25cd6a257c5b1a66', '{"calls":9,"errors":0,"bytes_saved":-1740,"latencies":{"44":1,"49":1,"57":1,"58":1,"59":1}}');
INSERT INTO users VALUES ('admin', 'admin', '[]', 0, NULL, NULL, NULL);
INSERT INTO users VALUES ('405337defcd19da0', 'ada', '["staff"]', 1799407716267, NULL, NULL, NULL);
INSERT INTO users VALUES ('30bce009b646fe48', 'bob', '["staff"]', 1799407716360, NULL, NULL, NULL);
INSERT INTO users VALUES ('cf2609d411a56286', 'eve', '["visitors"]', 1799407716450, NULL, NULL, NULL);
INSERT INTO users VALUES ('48310107115b8436', 'disabled', '["staff"]', 1799407716532, NULL, NULL, 1799407716792);
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '25ae90190c92496852f972a6cc447031eda68c165f1be44960e4a4371878024b', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '256c657f98798d40f3ca7166ca6f2b58e4fd5cd98c45970495c39e960a9daf7e', '\x0000803f0000000000000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', 'fa053d9ef198b2fa10850d9fd13d21de2479d9ebfe9c68e21939c753734e1695', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '9cefdea2b8464977efa0f416e9bc8ded9fce1cb7592bce86ba47207d940199cc', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', 'da353a9dd0e48a24909113be5af27252c251c3cd5b12678b838d60cc5821f4e9', '\x0000803f0000000000000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '432acd65db621fec35ad0729eccdb79f61553110c9827125bcda6d72f5f92a5b', '\x0000803f0000000000000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '436ef38629028c4e880cd08cf8ff72e34e12b4493c3377138947ce4c2fd8128a', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '51d42418203247dd440830975b1407ddc79da931e92d61dc12e7a1b85cad7da8', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '225c7bb95e49feddda3e0cb870614dc89e6f69aa7e33434f0baeffed11faee64', '\x000000000000803f00000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '09b3a987980e0e645409ce9c962334286392ce8c078138e6f04b76f36624588b', '\x00000000000000000000803f');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', 'd2aefbcee6ea7f45cbad5584297529235884557f13f7081f1b926f3dc45ab827', '\x000000000000803f00000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '291babefa67178db793acea135afb4fd772909b482264a5cc224ced0cfb7a944', '\x000000000000803f00000000');
INSERT INTO vectors VALUES ('ed554bd4df7c8dcf7207bbe151a6046d9e67f8e85da3200711c72edb2c34f9cc', '84e8c5b54b70b1a883e5a649642f52863a77bb4655401448271e950c251d92b8', '\x0000803f0000000000000000');
ALTER TABLE ONLY audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (id);
ALTER TABLE ONLY baselines
    ADD CONSTRAINT baselines_pkey PRIMARY KEY (server, fingerprint);
ALTER TABLE ONLY catalogs
    ADD CONSTRAINT catalogs_pkey PRIMARY KEY (server, fingerprint, scope);
ALTER TABLE ONLY credentials
    ADD CONSTRAINT credentials_pkey PRIMARY KEY (user_id, server);
ALTER TABLE ONLY format_versions
    ADD CONSTRAINT format_versions_pkey PRIMARY KEY (version);
ALTER TABLE ONLY homes
    ADD CONSTRAINT homes_pkey PRIMARY KEY (user_id);
ALTER TABLE ONLY keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY known_tools
    ADD CONSTRAINT known_tools_pkey PRIMARY KEY (server, digest);
ALTER TABLE ONLY lessons
    ADD CONSTRAINT lessons_pkey PRIMARY KEY (user_id, model, server, tool);
ALTER TABLE ONLY orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (server);
ALTER TABLE ONLY processes
    ADD CONSTRAINT processes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (minute, process_id);
ALTER TABLE ONLY users
    ADD CONSTRAINT users_oidc_subject_key UNIQUE (oidc_subject);
ALTER TABLE ONLY users
    ADD CONSTRAINT users_pkey PRIMARY KEY (id);
ALTER TABLE ONLY vectors
    ADD CONSTRAINT vectors_pkey PRIMARY KEY (model, text_sha256);
CREATE INDEX audit_by_holder ON audit USING btree (holder, last_at, bytes);
CREATE INDEX audit_by_time ON audit USING btree (last_at, id);
CREATE INDEX keys_by_user ON keys USING btree (user_id, kind);
CREATE INDEX known_tools_by_name ON known_tools USING btree (server, tool);
CREATE INDEX tasks_by_expiry ON tasks USING btree (expires_at);
CREATE INDEX tasks_by_status ON tasks USING btree (status, process_id);
CREATE INDEX tasks_by_user ON tasks USING btree (user_id, created_at, id, status, ending_bytes);
CREATE UNIQUE INDEX users_by_name ON users USING btree (lower(name));
ALTER TABLE ONLY keys
    ADD CONSTRAINT keys_user_id_fkey FOREIGN KEY (user_id) REFERENCES users(id);
