"""The words in a column's name that count as evidence of what it holds. Each list is for `Column.is_called`."""

ID = "id no nr num number key code uuid guid ref reference hash token"

# Times
TIME = "time timestamp datetime date ts t dt at when created epoch day step datum data fecha zeit zeitpunkt"
TIME_OF_DAY = "time hour clock uhrzeit zeit heure hora ora tijd čas"
STANDING_TIME = "birth born dob signup registered registration joined opened expiry expires"
STAY_TIME = "admit admitted admission admittime intime discharge dischtime outtime"
OTHER_TIME = (
    f"{STANDING_TIME} {STAY_TIME} due updated modified end value post posted posting booking booked settled "
    "settlement ship shipped delivery delivered loaded ingested dropoff"
)
DURATION = "duration length elapsed total wait talk hold lap play watch"
YEAR = "year yr yyyy jahr año ano année anno jaar rok"
MONTH = "month mo mon mnth mm monat mes mês mois mese maand"
DAY = "day dd tag dia día jour giorno dag"
HOUR = "hour hr hh stunde hora heure"

# Users
PERSON = (
    "user uid customer cust client household member patient subscriber player visitor person shopper buyer cardholder "
    "student learner employee guest rider entity subject kunde kundennummer cliente usuario utilisateur username"
)
CONTACT = "email mail login distinct"
ACCOUNT = "account acct acc card cc pan wallet iban msisdn record stay admission konto conta cuenta"
DEVICE = "device machine vehicle"
TRAIT = (
    "type category class group segment tier level status brand network age gender sex city state country region zip "
    "agent score rating balance limit count present counterparty to dest destination recipient model os domain"
)
NOT_A_USER = (
    "event transaction trans txn tx row line order basket invoice receipt session item product sku article store shop "
    "merchant seller page ad campaign movie song track category"
)

# Fields
MONEY = (
    "amount amt price cost sale spend spent revenue total fee disc discount balance paid debit credit withdrawal "
    "deposit payment charge refund tax tip fare gross net betrag umsatz montant importe importo valor bedrag částka"
)
NOT_MONEY = "id code key type method count"
OCCASION = "session basket invoice receipt visit"
MEASURE = "quantity qty count unit age duration second minute hour day length size weight distance score rating value"
KIND = (
    "type category cat class group status kind zip postcode mcc sku upc ean gtin store shop branch merchant "
    "product item channel region country department dept brand terminal currency account"
)
KIND_OR_COUNT = "app device os browser platform carrier publisher advertiser campaign site ip port city genre model"
"""In the singular, and alone, these name a thing. In the plural they count them."""
AS_OF_TODAY = (
    "status active inactive closed churn churned cancelled canceled returned refunded current last lifetime ltv"
)
"""A column of such a name changes with time. If it has no time of its own, it tells of the day of the export."""
PLANNED_TIME = "due end ends until valid expiry expires expiration deadline"

# Label tables
LABEL = "label target outcome y"
OUTCOME = f"{LABEL} churn churned converted cancelled canceled died death future next after later"
CUTOFF = "cutoff cut prediction predict asof as snapshot index reference ref observation scoring"
