//! A real nginx with nearly its default config.

use std::{process::Command, time::Duration};

use super::{ChildGuard, Gateway, TestEnvironment, reserve_port};

pub struct Nginx {
    pub url: String,
    pub process: ChildGuard,
}

impl Nginx {
    /// Starts nginx as a round-robin proxy for `gateways`.
    pub fn start_proxy(environment: &TestEnvironment, gateways: &[&Gateway]) -> Self {
        let reserved_port = reserve_port();
        let port = reserved_port.address.port();
        let servers: String = gateways
            .iter()
            .map(|gateway| format!("server {};", gateway.build_url("").replace("http://", "")))
            .collect();
        let temp_paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path nginx-{kind};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{
                 access_log off; gzip on; gzip_types *; gzip_proxied any; client_max_body_size 0; {temp_paths}
                 upstream gateways {{ {servers} }}
                 server {{
                     listen 127.0.0.1:{port};
                     location / {{ proxy_pass http://gateways; proxy_set_header Host $http_host; proxy_read_timeout 15s; }}
                 }}
             }}"
        );
        std::fs::write(environment.resolve_path("nginx.conf"), config).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(environment.resolve_path(""));
        let mut process = ChildGuard(command.spawn().unwrap());
        while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(process.0.try_wait().unwrap().is_none(), "nginx exited");
            std::thread::sleep(Duration::from_millis(10));
        }
        Self { url: format!("http://127.0.0.1:{port}/mcp"), process }
    }
}
