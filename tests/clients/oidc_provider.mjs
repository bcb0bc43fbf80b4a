// A real OpenID provider on loopback, with a new signing key. It takes a port, and prints its issuer.
// Each client is a user, and all but `guest` are in the group `staff`.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import process from "node:process";

import Provider from "oidc-provider";

const server = createServer().listen(Number(process.argv[2]), "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  clients: ["ann", "bob", "guest"].map((name) => ({
    client_id: name,
    client_secret: "secret",
    grant_types: ["client_credentials"],
    redirect_uris: [],
    response_types: [],
  })),
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, resource) => ({
        scope: "",
        audience: resource.replace(/:brief$/, ""),
        accessTokenTTL: resource.endsWith(":brief") ? 1 : 3600,
        accessTokenFormat: "jwt",
      }),
    },
  },
  ttl: { ClientCredentials: (_, token) => token.resourceServer.accessTokenTTL },
  extraTokenClaims: (_, token) => ({ groups: token.clientId === "guest" ? [] : ["staff"] }),
});
server.on("request", provider.callback());
process.stdout.write(`${issuer}\n`);
