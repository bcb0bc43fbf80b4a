<SoftwareIdentity xmlns="http://standards.iso.org/iso/19770/-2/2015/schema.xsd" xmlns:h="http://www.w3.org/2001/04/xmlenc#sha384">
<Meta colloquialVersion="00.00.0a.00.01"></Meta>
<Payload>
<Resource active="True" alternatives="1" index="0" size="48" h:Hash0="bec021b4f368e3069134e012c2b4307083d3a9bdd206e24e5f0d86e13d6636655933ec2b413465966817a9c208a11717"/>
<Resource active="True" alternatives="1" index="1" size="48" h:Hash0="8d2ce87d86f55fcfab770a047b090da23270fa206832dfea7e0c946fff451f819add242374be551b0d6318ed6c7d41d8"/>
<Resource active="True" alternatives="1" index="2" size="48" h:Hash0="db475240477c5e4497a2c5724ca485f5b1f2c2fc0602b92bae234238ec8d4e873a7148c739593e95a7f4dfe7c6e69f69"/>
<Resource active="True" alternatives="1" index="3" size="48" h:Hash0="8a6c69af6fb6247635f837958446fb8f10e39bd5fbc244f7e635176339a3be614f6394247f01dbe1126c178c7bd48cb5"/>
<Resource active="True" alternatives="1" index="4" size="48" h:Hash0="e912b65ebb17b1c5d5e13fc7679cbcc56d75d9ec59eac3030186c199bd68b99c7272830c3348edfe8130ea3c02c33fcb"/>
<Resource active="True" alternatives="1" index="5" size="48" h:Hash0="598d26bee77a583a7a57bf1cbfc861fb9d8542dde4a868ada4aff5d0fb93aab41de37cad129159412ffcacdcef933272"/>
<Resource active="True" alternatives="1" index="6" size="48" h:Hash0="ad0afad02fa57cb93ce03006a67d1f58522f3a59f253edb7ba5abbd747226490df0c6ab7973a244a1de1c52ec3298224"/>
<Resource active="False" alternatives="0" index="7" size="48"/>
<Resource active="True" alternatives="1" index="8" size="48" h:Hash0="1b31f827313ecd2099362d15ed22c4af62defc0fafa8d944fef85167c1af0cfc76c7083941891b136200d0779019b57a"/>
<Resource active="True" alternatives="1" index="9" size="48" h:Hash0="1f04ac7ef36d8652363c75ce68109badf388ea06f2696924eb413eea47578a80f30a46deb7257dcce4779f7de8eef43b"/>
<Resource active="True" alternatives="1" index="10" size="48" h:Hash0="ec664e889ed6c1b2763cacf7899d95b7f347373eb982e523419feea3aa362d891b3bf025f292267a5854049091789c3e"/>
<Resource active="True" alternatives="1" index="11" size="48" h:Hash0="2deb5d512a82fb61b846799f41367b0172a8a82a4b1539fa9f3fd148bdd1db7eb053b452eb916523186cbbe41e9f2fbb"/>
<Resource active="True" alternatives="1" index="12" size="48" h:Hash0="0bd1deb1f5e4e39430c978756a4b302b804625f39ee749d276f19eff7d5960e7fb14cdbbbe288a169c88846d6db01d8c"/>
<Resource active="False" alternatives="0" index="13" size="48"/>
<Resource active="False" alternatives="0" index="14" size="48"/>
<Resource active="False" alternatives="0" index="15" size="48"/>
<Resource active="False" alternatives="0" index="16" size="48"/>
<Resource active="False" alternatives="0" index="17" size="48"/>
<Resource active="False" alternatives="0" index="18" size="48"/>
<Resource active="False" alternatives="0" index="19" size="48"/>
<Resource active="False" alternatives="0" index="20" size="48"/>
<Resource active="False" alternatives="0" index="21" size="48"/>
<Resource active="False" alternatives="0" index="22" size="48"/>
<Resource active="False" alternatives="0" index="23" size="48"/>
<Resource active="False" alternatives="0" index="24" size="48"/>
<Resource active="False" alternatives="0" index="25" size="48"/>
<Resource active="False" alternatives="0" index="26" size="48"/>
<Resource active="False" alternatives="0" index="27" size="48"/>
<Resource active="False" alternatives="0" index="28" size="48"/>
<Resource active="False" alternatives="0" index="29" size="48"/>
<Resource active="False" alternatives="0" index="30" size="48"/>
<Resource active="False" alternatives="0" index="31" size="48"/>
<Resource active="False" alternatives="0" index="32" size="48"/>
<Resource active="False" alternatives="0" index="33" size="48"/>
<Resource active="False" alternatives="0" index="34" size="48"/>
<Resource active="False" alternatives="0" index="35" size="48"/>
<Resource active="False" alternatives="0" index="36" size="48"/>
<Resource active="False" alternatives="0" index="37" size="48"/>
<Resource active="False" alternatives="0" index="38" size="48"/>
<Resource active="False" alternatives="0" index="39" size="48"/>
<Resource active="False" alternatives="0" index="40" size="48"/>
<Resource active="False" alternatives="0" index="41" size="48"/>
<Resource active="False" alternatives="0" index="42" size="48"/>
<Resource active="False" alternatives="0" index="43" size="48"/>
<Resource active="False" alternatives="0" index="44" size="48"/>
<Resource active="False" alternatives="0" index="45" size="48"/>
<Resource active="False" alternatives="0" index="46" size="48"/>
<Resource active="False" alternatives="0" index="47" size="48"/>
<Resource active="False" alternatives="0" index="48" size="48"/>
<Resource active="False" alternatives="0" index="49" size="48"/>
<Resource active="False" alternatives="0" index="50" size="48"/>
<Resource active="False" alternatives="0" index="51" size="48"/>
<Resource active="False" alternatives="0" index="52" size="48"/>
<Resource active="False" alternatives="0" index="53" size="48"/>
<Resource active="False" alternatives="0" index="54" size="48"/>
<Resource active="False" alternatives="0" index="55" size="48"/>
<Resource active="False" alternatives="0" index="56" size="48"/>
<Resource active="False" alternatives="0" index="57" size="48"/>
<Resource active="False" alternatives="0" index="58" size="48"/>
<Resource active="False" alternatives="0" index="59" size="48"/>
<Resource active="False" alternatives="0" index="60" size="48"/>
<Resource active="False" alternatives="0" index="61" size="48"/>
<Resource active="False" alternatives="0" index="62" size="48"/>
<Resource active="False" alternatives="0" index="63" size="48"/>
</Payload>
<ds:Signature xmlns:ds="http://www.w3.org/2000/09/xmldsig#"><ds:SignedInfo><ds:CanonicalizationMethod Algorithm="http://www.w3.org/2006/12/xml-c14n11"></ds:CanonicalizationMethod><ds:SignatureMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha384"></ds:SignatureMethod><ds:Reference URI=""><ds:Transforms><ds:Transform Algorithm="http://www.w3.org/2000/09/xmldsig#enveloped-signature"></ds:Transform><ds:Transform Algorithm="http://www.w3.org/2006/12/xml-c14n11"></ds:Transform></ds:Transforms><ds:DigestMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#sha384"></ds:DigestMethod><ds:DigestValue>QBeLB9EnOJn5YXLj04s1w0zesbuZyYn7SfdRh5zApDUhzL8GQEYP7WcjsaKwaeJx</ds:DigestValue></ds:Reference></ds:SignedInfo><ds:SignatureValue>jJtgs/PXlKNGZikyxghmZ188eepgY+Z6o3af4rDHnitmIFgz/tOhXDhvoOXTOx6QEXNfk5aeaXz5MPJmT0M+0xiFVpbxOX9RlWjRqhUYXDQMfG9PSaeetFZRSIMy4D9H</ds:SignatureValue><ds:KeyInfo><ds:X509Data><ds:X509Certificate>MIIBbDCB8qADAgECAgEUMAoGCCqGSM49BAMDMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gaXNzdWVyMCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gc2lnbmVyMHYwEAYHKoZIzj0CAQYFK4EEACIDYgAEYy4WLs+Hp+64rY7/p49au3wjynnnXqnxfHsnK5zqO7GTiIaYbPKQVrDo8uhzLGjJa6pGS1FVPXHuKkpfuEs8aSkRGxYNBelCsZNs6bQfKVMUdkFsXfelUkc/K3McEmD9MAoGCCqGSM49BAMDA2kAMGYCMQC3x8IADA1qPVah/16+sWfXmzbieXtXx0LeKVHrNEFT4sWUtfhWGZUhNWpvugIwaawCMQDKricwM/hwsBKQiPSw6yDt7zhEMRwnk962MuTs6lR6LTZ2XT0S/ywpJf22oKqvQfw=</ds:X509Certificate><ds:X509Certificate>MIIBejCCAQCgAwIBAgIBFTAKBggqhkjOPQQDAzAbMRkwFwYDVQQDDBBTaW11bGF0ZWQgUklNIENBMCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gaXNzdWVyMHYwEAYHKoZIzj0CAQYFK4EEACIDYgAEMWmT6pPOVsSVlAs8+7CHjIRpLe7h/aDF9WJx53IinlrwEsMcTeOXiylAb0iXX4x2Vjpb2b1ZLrr+AZcFODFBVpFN+mZ73tDyn2t630NR6Ftt+2g/XsDO3gEh04aCGbs6oxAwDjAMBgNVHRMEBTADAQH/MAoGCCqGSM49BAMDA2gAMGUCMQC+pUGtnIpKtyO4TzshgrWxbrwG3DjLoVy52KAJiseA7fady5djnunaGR8XWJFyFikCMD3Y6A1k7ijI2pYpBREeNxoWlQueJBdmSr/FYwgMGmmvVbxmDoknobjRiJKBM934aw==</ds:X509Certificate><ds:X509Certificate>MIIChzCCATugAwIBAgIBFjBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATAwIzEhMB8GA1UEAwwYQW5jaG9yaXRlIHNpbXVsYXRlZCByb290MCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMBsxGTAXBgNVBAMMEFNpbXVsYXRlZCBSSU0gQ0EwdjAQBgcqhkjOPQIBBgUrgQQAIgNiAAShIXDqzpbp2FX7Xps+QB4aPsNx+dW0F2Xqpb8paw4OU35nK5qS7dQ/0V1Wyb+8OiSc4TPuZ0orn7T0GaCEaCac6gIa+JvsEK0yZFVrYp/gj0BGkgUS1PlsQ6lGeRvZyZqjEDAOMAwGA1UdEwQFMAMBAf8wQQYJKoZIhvcNAQEKMDSgDzANBglghkgBZQMEAgIFAKEcMBoGCSqGSIb3DQEBCDANBglghkgBZQMEAgIFAKIDAgEwA4IBAQBtF7zwF99doqssW3QlFb8njXgfTlwFrXZY3unli3tMj/3Az6zVYZ0Pgy+ECYqeiBs5+TM27paaVyD/YeXK/uG6kHt8+4fFc529BRmO/jWYoqXXrZot2NQ6/QWJfmqaBub8SuvdIC8nwEOJ4Uf5Es1ZEwSKke2yH089oidlvWQ6+nNF3dPfRJhqkI0CSLcLX/yCgq6X2vwCqlMm/PbdG5Go43S+/wbGmVa0iK3WlunTQoQzDjucopLJhOW6lc3+BI0B7Q+SyMMXeCkrooETAtbsvQocZeT5BZVZvQnKp0rLItFb3I4durLcO7H0U9DQjaSfOF35R3XfxHk2uWdu/AoY</ds:X509Certificate><ds:X509Certificate>MIIDPTCCAfGgAwIBAgIBATBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATAwIzEhMB8GA1UEAwwYQW5jaG9yaXRlIHNpbXVsYXRlZCByb290MCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMCMxITAfBgNVBAMMGEFuY2hvcml0ZSBzaW11bGF0ZWQgcm9vdDCCASIwDQYJKoZIhvcNAQEBBQADggEPADCCAQoCggEBALmtVLJKIebQ0fXR9CtSMLQ/K54KfTKx8fpozkc9ejyQ+y48zCg+ZoPYDq0/cP762FuSsUmNmP0IO5tCZ1sMCwSfWpPH1ee8oxb5IDwQ0Qpokv/fjw26JOdE6vo2MUT8Ibt4ZG5K3uAwWuJo9xZlopRu2oNpmis8S2BV8UjGiq5j/X1m2qQovi0SfI8EiEaS4HRvA3Yx4Duw7l0J98Xd8dCbW3S6LmgxZPO10qoFERNretwZ0v23Y5buR7SVDPZy+oNCErKor3PrwU1YCjCaDJrYghCGRrOdRNHsmQbkSwyiVKINXJ6ic40/tEnp6B2bGRhQG8+S7x9l71ziscBPXKMCAwEAAaMQMA4wDAYDVR0TBAUwAwEB/zBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATADggEBAKLF1IiR7CXExickHV5rESi8szVwnIHgsoGSBQIKRdcNEicrb3R2+XNdeTcOrCL1kHVcVGAsZXF24j6q6/pBbEIG6e7rrg9I40YOO8VwiMCUoZu1TjLEmBPf9yFbiirXrzRAQCODW+3Ayun6ZoO2g5OCBmsKpF4QsOy+Ug/TAPY2WT76FUMULErL9YWz5ics8JFlFfu7BqnbTDyiR+AxP8YYnkmj2/hfiYJ2IErV/HpZ4kJEbUx01roxQw7Q7ELsvP9aYKCuG1VxySBjtjy77iOEXh8I6KfKqaWVkvu4NwcR0iN/IV1tT4Um78XquJd0RnChzpjlyabaeC8aisqXznk=</ds:X509Certificate></ds:X509Data></ds:KeyInfo></ds:Signature></SoftwareIdentity>