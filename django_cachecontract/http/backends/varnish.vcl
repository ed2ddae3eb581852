vcl 4.1;

# Include this after your backends and before your own subroutines, and start Varnish with a
# listener named "purge" that only your workers can reach: -a purge=10.0.0.5:6091
# A list of client addresses wouldn't do: behind a TLS proxy, every visitor has the proxy's.

import xkey;

sub vcl_recv {
    if (req.method == "PURGE") {
        if (local.socket != "purge") {
            return (synth(403));
        }
        set req.http.Purged = xkey.purge(req.http.Purge-Tags);
        return (synth(200));
    }
}

sub vcl_synth {
    if (req.method == "PURGE" && resp.status == 200) {
        set resp.http.Purged = req.http.Purged;
    }
}

sub vcl_backend_response {
    if (beresp.http.Surrogate-Key) {
        set beresp.http.xkey = beresp.http.Surrogate-Key;
        # A 304 would renew the page under the tags that it had before.
        set beresp.keep = 0s;
    }
}

sub vcl_deliver {
    unset resp.http.xkey;
    unset resp.http.Surrogate-Key;
}
