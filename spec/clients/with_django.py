"""Django: migrates its own apps and `shop`, whose models are sharded, and then uses the ORM and the admin site."""
import datetime

import django
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Avg, Count, Exists, F, Max, OuterRef, Subquery, Sum
from django.db.models.functions import TruncMonth

from transcript import DATABASE, HOST, PASSWORD, PORT, USER, show

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "HOST": HOST, "PORT": PORT, "USER": USER,
                           "PASSWORD": PASSWORD, "NAME": DATABASE}},
    INSTALLED_APPS=["shop"] + ["django.contrib." + app for app in "admin auth contenttypes sessions messages".split()],
    MIDDLEWARE=["django.contrib.sessions.middleware.SessionMiddleware",
                "django.contrib.auth.middleware.AuthenticationMiddleware",
                "django.contrib.messages.middleware.MessageMiddleware"],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True, "OPTIONS": {
        "context_processors": ["django.template.context_processors.request",
                               "django.contrib.auth.context_processors.auth",
                               "django.contrib.messages.context_processors.messages"]}}],
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField", ROOT_URLCONF=__name__, SECRET_KEY="test", STATIC_URL="/static/",
    ALLOWED_HOSTS=["testserver"], USE_TZ=True, TIME_ZONE="UTC",
)
django.setup()

# These need the settings.
from django.contrib import admin
from django.contrib.auth.models import User
from django.test import Client
from django.urls import path

from shop.models import Customer, Line, Order, Product

admin.site.register(Order, list_display=["id", "customer", "placed"], date_hierarchy="placed", list_filter=["status"],
                    search_fields=["customer__email"])
urlpatterns = [path("admin/", admin.site.urls)]


def day(number):
    return datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc) + datetime.timedelta(days=number)


def migrate():
    call_command("migrate", "shop", "0001")
    first = MigrationExecutor(connection).loader.project_state(("shop", "0001_initial")).apps
    for number in range(3):
        customer = first.get_model("shop", "Customer").objects.create(email=f"early{number}@example.org")
        customer.orders.create(placed=day(number))
    call_command("migrate")
    call_command("makemigrations", "--check", "--dry-run")


def write():
    products = Product.objects.bulk_create(Product(name=f"p{n}", price=n + 0.5) for n in range(3))
    customers = Customer.objects.bulk_create(Customer(email=f"c{n}@example.org", details={"n": n}) for n in range(5))
    orders = Order.objects.bulk_create(Order(customer=customers[n % 5], placed=day(9 * n)) for n in range(12))
    Line.objects.bulk_create(Line(order=order, product=product, quantity=order.id)
                             for order in orders for product in products[:1 + order.id % 3])
    show("keys", [[each.id for each in made] for made in (products, customers, orders)])
    for email in ("c1@example.org", "new@example.org", "new@example.org"):
        show("get_or_create", Customer.objects.get_or_create(email=email, defaults={"name": "New"}))
    show("update_or_create", Customer.objects.update_or_create(email="c2@example.org", defaults={"name": "Two"}))
    Customer.objects.bulk_create([Customer(email="c3@example.org"), Customer(email="d@example.org")],
                                 ignore_conflicts=True)
    for order in orders:
        order.status = "paid" if order.id % 2 else "sent"
    Order.objects.bulk_update(orders, ["status"])
    show("update", Line.objects.filter(order__customer__name="Two").update(quantity=F("quantity") + 1))
    with transaction.atomic():
        order = Order.objects.select_for_update().get(id=orders[0].id)
        order.customer = customers[1]
        order.save()
    for wrong in (Customer(email="c0@example.org"), Order(customer_id=999, placed=day(0))):
        try:
            with transaction.atomic():
                Customer.objects.create(email="undone@example.org")
                wrong.save()
        except IntegrityError as error:
            show("refused", (error.__cause__.pgcode, error.__cause__.diag.constraint_name))
    show("delete", sorted(customers[4].delete()[1].items()))


def read():
    lines = Line.objects.select_related("order__customer", "product").order_by("-quantity", "id")
    show("select_related", [(each.id, each.order.customer.email, each.product.name) for each in lines[2:8]])
    customers = Customer.objects.order_by("email")
    show("prefetch", [(each.email, len(each.orders.all())) for each in customers.prefetch_related("orders")])
    show("aggregate", Line.objects.aggregate(Avg("quantity"), Max("order__placed"), Count("order", distinct=True)))
    spent = Sum(F("orders__lines__quantity") * F("orders__lines__product__price"))
    show("annotate", list(customers.annotate(spent=spent).filter(spent__gt=0).values_list("email", "spent")))
    show("months", sorted(Order.objects.values_list(TruncMonth("placed")).annotate(Count("id"))))
    own = Order.objects.filter(customer=OuterRef("pk"))
    show("subquery", list(customers.filter(Exists(own)).values_list(Subquery(own.order_by("-placed").values("id")[:1]))))
    show("json", list(customers.filter(details__n__gte=2)))
    show("iterator", [each.id for each in Order.objects.order_by("id").iterator(chunk_size=4)])


def use_admin_site():
    User.objects.create_superuser("root", password="secret")
    browser = Client()
    show("log in", browser.post("/admin/login/", {"username": "root", "password": "secret"}).status_code)
    show("list", browser.get("/admin/shop/order/?q=c1").content.count(b'class="action-select"'))
    form = {"customer": 1, "placed_0": "2024-05-01", "placed_1": "12:00", "status": "open"}
    show("add", browser.post("/admin/shop/order/add/", form).status_code)
    show("delete", browser.post("/admin/shop/order/5/delete/", {"post": "yes"}).status_code)
    show("log", list(admin.models.LogEntry.objects.order_by("id").values_list("object_repr", "action_flag")))


def inspect_and_undo():
    call_command("inspectdb")
    call_command("dumpdata", "shop")
    call_command("flush", "--no-input")
    show("after flush", Customer.objects.create(email="first@example.org").id)
    # A sharding key cannot be narrowed again.
    call_command("migrate", "shop", "0002", "--fake")
    call_command("migrate", "shop", "zero")
    show("tables", connection.introspection.table_names())


for step in (migrate, write, read, use_admin_site, inspect_and_undo):
    step()
